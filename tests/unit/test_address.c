/* Addresses and lists of them, as people type them. */
#include "proto/address.h"
#include "proto/bounds.h"
#include "tests/unit/testing.h"

static void reads_each_form(void **state UNUSED)
{
    static const struct {
        const char *text, *host;
        uint16_t port;
        bool local;
    } cases[] = {
        {"host0:50000", "host0", 50000, false},    {":1", "", 1, false},
        {"[::1]:65535", "::1", 65535, false},      {"[fe80::1%eth0]:7", "fe80::1%eth0", 7, false},
        {" 10.0.0.1:0\r\n", "10.0.0.1", 0, false}, {"@psd-1", "psd-1", 0, true},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct address address;
        struct error error;
        assert_int_equal(address_parse(&address, cases[i].text, &error), 0);
        assert_string_equal(address.host, cases[i].host);
        assert_int_equal(address.port, cases[i].port);
        assert_int_equal(address.local, cases[i].local);
    }
}

static void reads_a_list_with_spaces_and_a_last_comma(void **state UNUSED)
{
    uint32_t count = 0;
    struct error error;
    struct address *list = address_parse_list("a:1, [::1]:2 ,b:3,\n", &count, &error);
    assert_non_null(list);
    assert_int_equal(count, 3);
    assert_string_equal(list[1].text, "[::1]:2");
    assert_int_equal(list[2].port, 3);
    free(list);
}

static void check_refused(const char *text, const char *advice)
{
    uint32_t count = 0;
    struct error error;
    assert_null(address_parse_list(text, &count, &error));
    assert_contains(error.text, advice);
}

static void names_each_mistake(void **state UNUSED)
{
    check_refused("", "is empty");
    check_refused("a:1,,b:2", "is empty");
    check_refused("host0", "has no port");
    check_refused("[::1]", "has no port");
    check_refused("::1:50000", "as [::1]:50000");
    check_refused("a:", "up to 65535");
    check_refused("a:65536", "up to 65535");
    check_refused("a:-1", "up to 65535");
    check_refused("a:18446744073709551617", "up to 65535");
    check_refused("a:0", "port 0");
    check_refused("grpc://a:1", "is a URL");
    check_refused("a:1 b:2", "with commas");
    check_refused("a:1;b:2", "with commas");
    check_refused("a:1,b:1, a:1", "a:1 is listed twice");
}

static void keeps_to_its_limits(void **state UNUSED)
{
    static char text[(MAX_SHARDS + 1) * 8];
    char *end = text;
    for (int i = 1; i <= MAX_SHARDS; i++)
        end += sprintf(end, ":%d,", i);
    uint32_t count = 0;
    struct error error;
    free(address_parse_list(text, &count, &error));
    assert_int_equal(count, MAX_SHARDS);
    sprintf(end, ":9999");
    check_refused(text, "more than 1024 shards");
    sprintf(text, "%0*d:1", ADDRESS_BYTES - 2, 0);
    check_refused(text, "too long");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_each_form),
        cmocka_unit_test(reads_a_list_with_spaces_and_a_last_comma),
        cmocka_unit_test(names_each_mistake),
        cmocka_unit_test(keeps_to_its_limits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
