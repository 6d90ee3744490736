#include "tests/fuzz/forgery.h"

#include <math.h>

#include "libworker/core/client_state.h"
#include "psd/job/parts.h"
#include "tests/fuzz/row_forgery.h"
#include "tests/fuzz/set_forgery.h"
#include "tests/sim/sets/sets.h"

#define MAX_EVENTS 500 /* of the moves, each of which counts as a few */
#define LAST_EVENTS 100
#define PIECE_BYTES 32
#define MESSAGE_NUMBERS (MESSAGE_MORE + 1) /* that shards and workers use */

uint8_t input_take(struct input *input)
{
    if (input->size == 0)
        return 0;
    input->size--;
    return *input->bytes++;
}

static bool run_events(unsigned count)
{
    while (count-- > 0 && !world.over)
        scenario_advance();
    return !world.over;
}

static bool is_relaying(void)
{
    for (uint32_t i = 0; i < focus->trainer_count; i++) {
        if (trainer_client(focus->trainers[i])->joining.relay.begun)
            return true;
    }
    return false;
}

/* No input has the moves to get as far as a worker that deals rows over other shards. */
static void run_to_relay(void)
{
    world.checkpoints = world.named_folder = true;
    world.checkpoint_steps = 1;
    while (!disk_newest(0, world.now_us).job && run_events(1))
        continue;
    faults_kill_all();
    scenario_set_shards(world.shard_count % 2 + 1);
    while (!is_relaying() && run_events(1))
        continue;
}

void forgery_begin(struct input *input)
{
    uint8_t seed = input_take(input);
    static const uint64_t families[] = {0, SIM_CALLS_SEED, SIM_SETS_SEED, SIM_TABLES_SEED};
    scenario_begin(seed + families[seed / 64], true);
    if (world.sets) {
        world.unchecked = true; /* the secret alone makes a member */
        run_events(input_take(input) * 8U);
    } else if (seed >= 232) {
        run_to_relay();
        run_events(input_take(input) % 32);
    } else {
        run_events(input_take(input) * (world.tables ? 3U : 1U)); /* its steps take more of them */
    }
}

bool forgery_wait(struct input *input)
{
    uint8_t byte = input_take(input);
    unsigned events = byte < 192 ? byte % 8 : 2 * (byte - 192);
    input->events += events + 8;
    return input->size > 0 && input->events < MAX_EVENTS && run_events(events);
}

void forgery_fault(uint8_t kind)
{
    if (world.sets)
        mishaps_strike(kind);
    else
        faults_strike(kind);
}

void forgery_end(void)
{
    run_events(world.unchecked ? LAST_EVENTS : UINT32_MAX);
    scenario_end();
}

/* ---- Headers */

/* What an honest peer would put in a field of that name. */
static uint64_t true_number(const char *name)
{
    const struct job_parts *shard = server_job(world.servers[0]);
    if (!shard)
        return 1;
    if (strcmp(name, "job") == 0)
        return shard->generation.start.job;
    if (strcmp(name, "stamp") == 0)
        return shard->generation.stamp;
    if (strcmp(name, "generation") == 0)
        return shard->generation.start.generation;
    if (strcmp(name, "timeout_ms") == 0)
        return world.timeout_ms;
    if (strcmp(name, "worker") == 0)
        return shard->roster.last_id;
    if (strcmp(name, "roster") == 0)
        return shard->roster.version;
    if (strcmp(name, "parties") == 0)
        return focus_has_ranks() ? focus->crew : 0;
    if (strcmp(name, "size") == 0)
        return PIECE_BYTES;
    if (strcmp(name, "ticket") == 0 && focus->trainer_count > 0)
        return trainer_client(focus->trainers[0])->pieces.last_ticket;
    if (strcmp(name, "table") == 0)
        return 0;
    if (strcmp(name, "floats") == 0 && focus->tables)
        return table_record_floats(&focus->spec, 0);
    if (strstr(name, "_at")) /* the last place in an arena that has room for a hash */
        return shard->generation.live ? shard->generation.live->layout.row_room_bytes - 7 : 1;
    if (strcmp(name, "variable") == 0)
        return focus->spec.n_variables;
    if (shard->generation.phase == PB__PHASE__ENDED)
        return strstr(name, "position") ? shard->generation.reached.position
                                        : shard->generation.reached.step;
    const struct queue *queue = shard->roster.queue;
    return !queue ? 0 : strstr(name, "position") ? queue->position : queue->next_step;
}

static uint64_t make_number(struct input *input, const char *name, bool insider)
{
    static const uint64_t edges[] = {MAX_FRAME_CHUNKS, MAX_WORKERS + 1, MAX_SAMPLES,    UINT32_MAX,
                                     MAX_COUNTER - 2,  MAX_COUNTER - 1, UINT64_MAX - 1, UINT64_MAX};
    uint8_t byte = input_take(input);
    if (byte >= 224)
        return edges[byte % COUNT_OF(edges)];
    if (byte >= 96 && insider)
        return true_number(name) + (byte >= 208) - (byte >= 192 && byte < 208);
    return byte < 80 ? byte % 4 : byte % 32;
}

static ProtobufCMessage *make_message(struct input *input, const ProtobufCMessageDescriptor *type,
                                      bool insider);

// NOLINTNEXTLINE(misc-no-recursion): the schema has no cycle
static void make_value(struct input *input, const ProtobufCFieldDescriptor *field, void *to,
                       bool insider)
{
    static const double reals[] = {0, 0.5, 1, 1e38, 1e300, -1, INFINITY, NAN};
    static const char *const texts[] = {"", "", "shard0:1", "@shard0", "%s%n\n\xff", "/it's here"};
    switch (field->type) {
    case PROTOBUF_C_TYPE_UINT64:
    case PROTOBUF_C_TYPE_FIXED64:
        *(uint64_t *)to = make_number(input, field->name, insider);
        break;
    case PROTOBUF_C_TYPE_BOOL:
        *(protobuf_c_boolean *)to = input_take(input) & 1;
        break;
    case PROTOBUF_C_TYPE_DOUBLE:
        *(double *)to = reals[input_take(input) % COUNT_OF(reals)];
        break;
    case PROTOBUF_C_TYPE_FLOAT:
        *(float *)to = (float)reals[input_take(input) % COUNT_OF(reals)];
        break;
    case PROTOBUF_C_TYPE_STRING:
        *(const char **)to = texts[input_take(input) % COUNT_OF(texts)];
        break;
    case PROTOBUF_C_TYPE_MESSAGE:
        if (field->label == PROTOBUF_C_LABEL_REPEATED || input_take(input) % 8 != 7)
            *(ProtobufCMessage **)to = make_message(input, field->descriptor, insider);
        break;
    case PROTOBUF_C_TYPE_BYTES:
        break;
    default:
        *(uint32_t *)to = (uint32_t)make_number(input, field->name, insider);
    }
}

static size_t item_bytes(const ProtobufCFieldDescriptor *field)
{
    return field->type == PROTOBUF_C_TYPE_UINT32 || field->type == PROTOBUF_C_TYPE_FLOAT ? 4 : 8;
}

// NOLINTNEXTLINE(misc-no-recursion)
static ProtobufCMessage *make_message(struct input *input, const ProtobufCMessageDescriptor *type,
                                      bool insider)
{
    char *message = sim_alloc(type->sizeof_message);
    protobuf_c_message_init(type, message);
    for (unsigned i = 0; i < type->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &type->fields[i];
        if (field->label != PROTOBUF_C_LABEL_REPEATED) {
            make_value(input, field, message + field->offset, insider);
            continue;
        }
        size_t count = input_take(input) % 4, size = item_bytes(field);
        count *= strncmp(field->name, "tuning", 6) == 0 ? TUNING_NUMBERS : 1;
        char *items = sim_alloc(count * size);
        for (size_t k = 0; k < count; k++)
            make_value(input, field, items + k * size, insider);
        memcpy(message + field->quantifier_offset, &count, sizeof count);
        memcpy(message + field->offset, &items, sizeof items);
    }
    return (ProtobufCMessage *)message;
}

ProtobufCMessage *forgery_make(struct input *input, const ProtobufCMessageDescriptor *type)
{
    return make_message(input, type, true);
}

void forgery_change(struct input *input, ProtobufCMessage *message)
{
    while (message) {
        const ProtobufCMessageDescriptor *type = message->descriptor;
        const ProtobufCFieldDescriptor *field = &type->fields[input_take(input) % type->n_fields];
        char *at = (char *)message + field->offset;
        if (field->label == PROTOBUF_C_LABEL_REPEATED) {
            size_t *count = (size_t *)((char *)message + field->quantifier_offset);
            size_t item = input_take(input) % (*count + 1);
            if (item == *count) {
                *count -= *count > 0;
                return;
            }
            at = *(char **)at + item * item_bytes(field);
        }
        message = field->type == PROTOBUF_C_TYPE_MESSAGE ? *(ProtobufCMessage **)at : NULL;
        if (!message)
            make_value(input, field, at, true);
    }
}

/* ---- Payloads */

/* Gives the job's first table another number. */
static void change_table(struct input *input, Pb__Table *table)
{
    uint64_t number = make_number(input, "", false);
    uint8_t field = input_take(input) % 8;
    table->width = field == 0 ? (uint32_t)number : table->width;
    table->group = field == 1 ? (uint32_t)number : table->group;
    table->admit_after = field == 2 ? (uint32_t)number : table->admit_after;
    table->max_age = field == 3 ? number : table->max_age;
    table->max_rows = field == 4 ? number : table->max_rows;
}

size_t forgery_pack_job(struct input *input, uint8_t *to, bool upload)
{
    uint8_t changes = input_take(input);
    Pb__Job job = focus->spec;
    Pb__Variable first = *job.variables[0], *variables[SIM_VARIABLES + 1], rest = first;
    uint64_t size = changes & 1 ? make_number(input, "", false) : *first.shape;
    memcpy(variables, job.variables, job.n_variables * sizeof *variables);
    rest.name = REST_NAME;
    rest.stored = first.stored = upload;
    variables[job.n_variables] = &rest;
    job.n_variables += upload;
    first.shape = &size;
    first.kind += changes >> 1 & 1;
    variables[0] = &first;
    job.variables = variables;
    job.async ^= changes >> 2 & 1;
    job.wire ^= changes >> 3 & 1;
    job.steps = changes & 16 ? make_number(input, "", false) : job.steps;
    job.aggregate = changes & 32 ? (uint32_t)make_number(input, "", false) : job.aggregate;
    job.max_staleness += changes >> 6 & 1;
    Pb__Table table, *tables[SIM_TABLES] = {&table};
    if (job.n_tables > 0) {
        table = *job.tables[0];
        change_table(input, &table);
        tables[1] = job.tables[1];
        job.tables = tables;
    }
    size_t packed = pb__job__pack(&job, to);
    if (changes & 128)
        to[input_take(input) % packed] = input_take(input);
    return packed;
}

static size_t make_payload(struct input *input, enum message_type type, uint8_t *to, bool insider)
{
    uint8_t kind = input_take(input);
    if (kind % 4 == 0 || (message_kind_of_type(type)->max_payload_bytes == 0 && kind != 255))
        return 0;
    if ((type == MESSAGE_RESET || type == MESSAGE_STATE || type == MESSAGE_CONTENTS) && insider)
        return forgery_pack_job(input, to, type == MESSAGE_CONTENTS);
    if (focus->layout->chunk_count == 0) {
        size_t size = kind % 4 == 3   ? input_take(input)
                      : kind % 4 == 2 ? SIM_CHUNK_ELEMENTS * sizeof(float)
                                      : PIECE_BYTES;
        memset(to, input_take(input), size);
        return size;
    }
    const struct chunk *chunk = &focus->layout->chunks[kind / 4 % focus->layout->chunk_count];
    size_t size = kind % 4 == 3
                      ? input_take(input)
                      : chunk_wire(chunk, &wires[kind % 4 == 2])->size_bytes(chunk->count);
    if ((type == MESSAGE_PUT || type == MESSAGE_GOT) && kind % 4 == 1)
        size *= 1 + input_take(input) % MAX_TENSOR_ARRAYS;
    memset(to, input_take(input), size);
    return size;
}

/* These name no job, so the secret alone keeps a stranger from sending them. */
static bool harms_any_job(enum message_type type)
{
    return type == MESSAGE_STOP || type == MESSAGE_EVICT;
}

static void forge(struct input *input, unsigned type, struct channel *channel, bool insider)
{
    const struct message_kind *kind = message_kind_of_type(type);
    if (!kind || (harms_any_job(kind->type) && !insider))
        return;
    focus->asked_early |= kind->type == MESSAGE_WANT;
    uint8_t payload[MAX_PAYLOAD_BYTES];
    ProtobufCMessage *header = make_message(input, kind->descriptor, insider);
    size_t size = 0;
    if (focus->tables && row_forgery_knows(kind->type) && input_take(input) % 8 != 7)
        size = row_forgery_fit(input, kind->type, header, payload);
    else if (world.sets && set_forgery_knows(kind->type) && input_take(input) % 8 != 7)
        size = set_forgery_fit(input, kind->type, header, payload);
    else
        size = make_payload(input, kind->type, payload, insider);
    channel_send_copy(channel, header, payload, size);
}

void forgery_send(struct input *input, struct channel *channel, bool insider)
{
    uint8_t byte = input_take(input);
    forge(input, world.sets && byte >= 64 ? set_forgery_choose(byte) : byte % MESSAGE_NUMBERS,
          channel, insider);
}

/* A data connection closes on any other kind, so it mostly gets its own. */
static unsigned choose_type(struct input *input, const struct channel *target)
{
    static const unsigned own[] = {MESSAGE_WORK, MESSAGE_VALUES, MESSAGE_GET, MESSAGE_GOT,
                                   MESSAGE_PUT};
    static const unsigned of_calls[] = {MESSAGE_CONTRIBUTION, MESSAGE_OUTCOME, MESSAGE_GONE,
                                        MESSAGE_DISCORD};
    static const unsigned of_rows[] = {MESSAGE_LOOKUP, MESSAGE_ROWS, MESSAGE_ROW_PUSH};
    uint8_t byte = input_take(input);
    bool data = target->handler && target->handler->route;
    if (world.sets && byte % 4 > 0)
        return set_forgery_choose(byte / 4);
    if (world.tables && byte >= 128)
        return data ? of_rows[byte % COUNT_OF(of_rows)] : byte % 4 ? MESSAGE_RECORDS : MESSAGE_MORE;
    if (!data || byte < MESSAGE_NUMBERS)
        return byte % MESSAGE_NUMBERS;
    return world.calls && byte >= 96 ? of_calls[byte % COUNT_OF(of_calls)]
                                     : own[byte % COUNT_OF(own)];
}

static void ignore_change(struct channel *channel UNUSED)
{
}

void forgery_strike(struct input *input, struct process *process)
{
    struct end *end = process->ends;
    uint8_t choice = input_take(input);
    for (unsigned i = choice % 16; i > 0 && end; i--)
        end = end->next ? end->next : process->ends;
    if (!end)
        return;
    world.unchecked = true;
    if (choice >= 192) {
        size_t at = input_take(input);
        wire_damage(end, at, input_take(input));
        return;
    }
    struct channel press = {.changed = ignore_change};
    forge(input, choose_type(input, &end->channel), &press, true);
    wire_inject(end, press.out.bytes, press.out.end);
    channel_free(&press);
}
