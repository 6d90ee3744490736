"""libworker.h, as ctypes sees it. ctypes releases the GIL during every call."""

import ctypes
import functools
import os
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

SONAME = "libworker.so.0"

OK, DONE, EINVAL, EORDER, EAGAIN, ENOMEM, EREFUSED, ESYSTEM = 0, 1, -1, -2, -3, -4, -5, -6
ELOST, EBROKEN, EUNSTORED, ECALL, STORE = -7, -8, -9, -10, 2
EFULL = -11
REST = -1

LogFunction = ctypes.CFUNCTYPE(None, c_void_p, c_int, c_char_p)


class OptimizerStruct(ctypes.Structure):
    _fields_ = (
        ("kind", c_int),
        ("nesterov", c_int),
        ("learning_rate", c_double),
        ("weight_decay", c_double),
        ("momentum", c_double),
        ("alpha", c_double),
        ("beta1", c_double),
        ("beta2", c_double),
        ("epsilon", c_double),
        ("lr_decay", c_double),
        ("initial_accumulator_value", c_double),
        ("clip_value", c_double),
        ("tensorflow", c_double),
        ("l1", c_double),
        ("reserved", c_double * 1),
    )


class TableOptionsStruct(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("width", c_int),
        ("admit_after", c_int),
        ("optimizer", OptimizerStruct),
        ("init_scale", c_double),
        ("seed", c_uint64),
        ("max_age", c_int64),
        ("max_rows", c_int64),
    )


class BagsStruct(ctypes.Structure):
    _fields_ = (
        ("count", c_int64),
        ("keys", c_void_p),
        ("bag_count", c_int64),
        ("offsets", c_void_p),
        ("weights", c_void_p),
    )


class OptionsStruct(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("servers", c_char_p),
        ("mode", c_int),
        ("wire", c_int),
        ("optimizer", OptimizerStruct),
        ("steps", c_int64),
        ("total_samples", c_int64),
        ("aggregate", c_int),
        ("max_staleness", c_int),
        ("deterministic", c_int),
        ("data", c_char_p),
        ("workers", c_int),
        ("transport", c_int),
        ("samples", c_int64),
        ("restart", c_int),
        ("observer", c_int),
        ("secret_file", c_char_p),
        ("wait_ms", c_int),
        ("log_level", c_int),
        ("log", LogFunction),
        ("log_context", c_void_p),
        ("job", c_char_p),
    )


class TokenStruct(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("step", c_int64),
        ("rank", c_int),
        ("world", c_int),
        ("first_sample", c_int64),
        ("samples", c_int64),
        ("position", c_int64),
        ("step_samples", c_int64),
        ("next_first_sample", c_int64),
        ("next_samples", c_int64),
        ("stride", c_int64),
        ("joins", c_int64),
        ("restored", c_int),
        ("donor", c_int),
        ("needs_state", c_int),
        ("store", c_int),
    )


class StatsStruct(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("job_steps", c_int64),
        ("job_samples", c_int64),
        ("roster_changes", c_int64),
        ("bytes_sent", c_int64),
        ("bytes_received", c_int64),
        ("wait_ns", c_int64),
        ("late_steps", c_int64),
        ("rejected_steps", c_int64),
        ("joins", c_int64),
        ("shards", c_int),
        ("shared_shards", c_int),
        ("unstored", c_int64),
    )


class WaitsStruct(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("for_others_ns", c_int64),
        ("for_worker_ns", c_int64),
        ("by_others_ns", c_int64),
        ("shard_cpu_ns", c_int64),
        ("shard", c_int),
        ("worker", c_int),
        ("worker_name", ctypes.c_char * 80),
        ("for_links_ns", c_int64),
        ("for_last_ns", c_int64),
        ("round_trip_ns", c_int64),
        ("io_cpu_ns", c_int64),
        ("io_threads", c_int),
        ("connections", c_int),
    )


_CALL = (c_int64, c_void_p, c_int)
_KEYED = (c_int, c_void_p, c_int, c_int64, c_void_p)

# Each function's result, then its arguments.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "lw_version": (c_char_p,),
    "lw_create": (c_void_p, POINTER(OptionsStruct)),
    "lw_declare": (c_int, c_void_p, c_char_p, c_int, c_int, POINTER(c_int64), c_void_p),
    "lw_add_optimizer": (c_int, c_void_p, POINTER(OptimizerStruct)),
    "lw_add_group": (c_int, c_void_p, c_double, c_double),
    "lw_set_group": (c_int, c_void_p, c_int, c_int),
    "lw_declare_setting": (c_int, c_void_p, c_char_p, c_char_p),
    "lw_join": (c_int, c_void_p),
    "lw_next_step": (c_int, c_void_p, POINTER(TokenStruct)),
    "lw_pull": (c_int, c_void_p, c_int, c_void_p),
    "lw_ready": (c_int, c_void_p, c_int),
    "lw_push": (c_int, c_void_p, c_int, c_void_p),
    "lw_drop_step": (c_int, c_void_p),
    "lw_value": (c_void_p, c_void_p, c_int),
    "lw_gradient": (c_void_p, c_void_p, c_int),
    "lw_arena_bytes": (c_size_t, c_void_p),
    "lw_set_optimizer": (c_int, c_void_p, c_int, POINTER(OptimizerStruct)),
    "lw_set_learning_rate": (c_int, c_void_p, c_int, c_double),
    "lw_set_samples": (c_int, c_void_p, c_int64),
    "lw_stale": (c_int, c_void_p),
    "lw_get_state": (c_int, c_void_p, c_int, c_void_p, c_void_p, POINTER(c_int64)),
    "lw_keep_state": (c_int, c_void_p),
    "lw_will_store": (c_int, c_void_p),
    "lw_set_state": (c_int, c_void_p, c_int, c_void_p, c_void_p, c_void_p, c_int64),
    "lw_declare_table": (c_int, c_void_p, c_char_p, POINTER(TableOptionsStruct)),
    "lw_table_group": (c_int, c_void_p, c_int),
    "lw_pull_rows": (*_KEYED, c_void_p),
    "lw_peek_rows": (*_KEYED, c_void_p),
    "lw_push_rows": (*_KEYED, c_void_p),
    "lw_pull_bags": (c_int, c_void_p, c_int, POINTER(BagsStruct), c_void_p),
    "lw_push_bags": (c_int, c_void_p, c_int, POINTER(BagsStruct), c_void_p),
    "lw_prefetch_rows": (*_KEYED, c_int),
    "lw_set_rows": (*_KEYED, c_void_p),
    "lw_set_rank": (c_int, c_void_p, c_uint64, c_int, c_int),
    "lw_add_comm": (c_int, c_void_p, POINTER(c_int), c_int, c_int64),
    "lw_all_reduce": (*_CALL, c_void_p, c_void_p, c_int64, c_int, c_int),
    "lw_reduce": (*_CALL, c_void_p, c_void_p, c_int64, c_int, c_int, c_int),
    "lw_reduce_scatter": (*_CALL, c_void_p, c_void_p, c_int64, c_int, c_int),
    "lw_all_gather": (*_CALL, c_void_p, c_void_p, c_int64, c_int),
    "lw_broadcast": (*_CALL, c_void_p, c_int64, c_int, c_int),
    "lw_all_to_all": (*_CALL, c_void_p, POINTER(c_int64), c_void_p, POINTER(c_int64), c_int),
    "lw_send": (*_CALL, c_void_p, c_int64, c_int, c_int, c_int),
    "lw_receive": (*_CALL, c_void_p, c_int64, c_int, c_int, c_int),
    "lw_barrier": _CALL,
    "lw_wait": (c_int, c_void_p, c_int64),
    "lw_test": (c_int, c_void_p, c_int64),
    "lw_store": (c_int, c_void_p, POINTER(c_void_p), c_void_p, c_size_t),
    "lw_load": (c_int64, c_void_p, c_int, c_void_p),
    "lw_hold": (c_int, c_void_p),
    "lw_finish": (c_int, c_void_p),
    "lw_leave": (c_int, c_void_p),
    "lw_kept": (c_char_p, c_void_p),
    "lw_abort": (None, c_void_p),
    "lw_destroy": (None, c_void_p),
    "lw_error": (c_char_p, c_void_p),
    "lw_get_stats": (c_int, c_void_p, POINTER(StatsStruct)),
    "lw_embedded_address": (c_char_p, c_void_p),
    "lw_host_shard": (c_int, c_void_p, c_int, c_int, c_char_p, c_char_p, c_int),
    "lw_hosted_workers": (c_int, c_void_p),
    "lw_take_waits": (c_int, c_void_p, POINTER(WaitsStruct)),
    "lw_trace_open": (c_void_p, c_char_p),
    "lw_set_trace": (c_int, c_void_p, c_void_p),
    "lw_trace_add": (c_int, c_void_p, c_char_p, c_char_p, c_int64, c_int64),
    "lw_trace_close": (c_int, c_void_p),
}


@functools.cache
def library() -> ctypes.CDLL:
    """The file that LIBWORKER_LIBRARY names, else the one beside this one, else the system's."""
    beside = sorted(Path(__file__).parent.glob("libworker.so*"))
    path = os.environ.get("LIBWORKER_LIBRARY") or (str(beside[0]) if beside else SONAME)
    try:
        loaded = ctypes.CDLL(path, use_errno=True)
        for name, (result, *arguments) in SIGNATURES.items():
            function = getattr(loaded, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise ImportError(
            f"cannot load libworker ({error}); install it, or set LIBWORKER_LIBRARY to its path"
        ) from error
    return loaded
