"""Deals a model's heads, MLP columns, experts and vocabulary to ranks, or says why it cannot."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise

from trtstack_builder.errors import BuildError
from trtstack_builder.graph.splits import Share
from trtstack_builder.limits import STATE_MULTIPLE
from trtstack_builder.models.network import Dimensions, RecurrentSizes
from trtstack_builder.options import MAX_RANKS, BuildOptions
from trtstack_builder.targets.cuda import packing as cuda_packing
from trtstack_builder.targets.target import Target

_GROUP_SIZES = (128, 64, 32)
_TOLERATED_SHARE = 1.05  # of an even one, for the sake of keeping large groups whole
_THINNEST_EXPERT = 256  # columns that a rank holds of one, unless it is told otherwise


@dataclass(frozen=True)
class Granularity:
    """What the formats and the packing need of a cut."""

    columns: int  # a matrix whose columns are a multiple of this is cut on multiples of it
    vocabulary: int


class _UnsplittableError(Exception):
    pass


def granularity_of(
    target: Target, dims: Dimensions, options: BuildOptions, *, is_prequantized: bool
) -> Granularity:
    """Only the CPU's plain matrices can be cut anywhere: all others come in blocks of columns."""
    is_plain = options.target == "cpu" and options.qformat == "full_prec" and not is_prequantized
    head = target.choose_format("float16", "vocabulary", dims.hidden_size)
    tokens = head.row_multiple
    if dims.vocab_size < tokens * MAX_RANKS:  # too few to round generously
        tokens = min(tokens, cuda_packing.ROW_MULTIPLE)
    return Granularity(1 if is_plain else min(_GROUP_SIZES), tokens)


def deal_shares(
    dims: Dimensions, granularity: Granularity, options: BuildOptions, has_act_order: bool = False
) -> list[Share]:
    """Act-order would scatter a part of an expert's width over all of its groups."""
    ranks, asked = options.tp_size, _asked_moe_tp_size(options, dims)
    try:
        return _deal(
            dims, granularity, ranks, asked or _moe_tp_size(dims, granularity, ranks, has_act_order)
        )
    except _UnsplittableError as error:
        if asked and _can_deal(dims, granularity, ranks):
            raise BuildError(
                f"--moe-tp-size {asked} with --moe-ep-size {ranks // asked} is not possible for "
                f"this model, because {error}"
            ) from None
        sizes = [n for n in range(1, MAX_RANKS + 1) if _can_deal(dims, granularity, n)]
        raise BuildError(
            f"--tp-size {ranks} is not possible for this model, because {error} "
            f"(possible: {', '.join(map(str, sizes))})"
        ) from None


def _asked_moe_tp_size(options: BuildOptions, dims: Dimensions) -> int | None:
    ranks, by_width, by_expert = options.tp_size, options.moe_tp_size, options.moe_ep_size
    if not (dims.num_experts and (by_width or by_expert)):
        return None
    by_width = by_width or max(1, ranks // (by_expert or 1))
    if by_width * (by_expert or ranks // by_width) != ranks:
        raise BuildError(f"--moe-tp-size times --moe-ep-size must be --tp-size, which is {ranks}")
    return by_width


def _moe_tp_size(
    dims: Dimensions, granularity: Granularity, ranks: int, has_act_order: bool = False
) -> int:
    """By width, ranks have equal work whichever experts are chosen. But thin parts are slow."""
    factors = [n for n in range(1, ranks + 1) if ranks % n == 0 and ranks // n <= dims.num_experts]
    for parts in reversed([] if has_act_order else factors):
        if dims.expert_size >= parts * _THINNEST_EXPERT:
            widest = max(map(len, _deal_mlp(dims.expert_size, granularity.columns, parts)))
            if widest <= _TOLERATED_SHARE * dims.expert_size / parts:
                return parts
    return min(factors, default=1)


def _can_deal(dims: Dimensions, granularity: Granularity, ranks: int) -> bool:
    try:
        _deal(dims, granularity, ranks, _moe_tp_size(dims, granularity, ranks))
    except _UnsplittableError:
        return False
    return True


def _deal(dims: Dimensions, granularity: Granularity, ranks: int, moe_tp_size: int) -> list[Share]:
    heads = _deal_heads(dims, granularity.columns, ranks)
    mlps = shared = experts = expert_mlps = [range(0)] * ranks
    if dims.intermediate_size:
        mlps = _deal_mlp(dims.intermediate_size, granularity.columns, ranks)
    if dims.shared_expert_size:
        shared = _deal_mlp(dims.shared_expert_size, granularity.columns, ranks)
    if dims.num_experts:
        sets = _split(dims.num_experts, 1, ranks // moe_tp_size, "experts")
        experts = [own for own in sets for _ in range(moe_tp_size)]
        expert_mlps = _deal_mlp(dims.expert_size, granularity.columns, moe_tp_size) * len(sets)
    tokens = _split(dims.vocab_size, granularity.vocabulary, ranks, "tokens")
    kv_heads, global_kv_heads = (
        [_kv_heads_of(own, dims.num_heads // dims.kv_shape(is_global=kind)[0]) for own in heads]
        for kind in (False, True)
    )
    states = _deal_state_groups(dims.recurrent, granularity.columns, ranks)
    dealt = zip(
        heads,
        kv_heads,
        mlps,
        shared,
        experts,
        expert_mlps,
        tokens,
        global_kv_heads,
        states,
        strict=True,
    )
    return [Share(*parts) for parts in dealt]


def _deal_state_groups(
    sizes: RecurrentSizes | None, column_multiple: int, ranks: int
) -> list[range]:
    if sizes is None:
        return [range(0)] * ranks
    multiple = math.lcm(
        STATE_MULTIPLE, 1 if sizes.value_width % column_multiple else column_multiple
    )
    unit = multiple // math.gcd(multiple, sizes.group_heads * sizes.value_size)
    what = "groups of recurrent heads" if sizes.key_size else "columns in a convolution"
    return _split(sizes.num_groups, unit, ranks, what)


def _kv_heads_of(heads: range, group: int) -> range:
    own = range(heads.start // group, (heads.stop - 1) // group + 1)
    if len(own) > 1 and len(heads) != len(own) * group:
        raise _UnsplittableError(f"a rank would hold parts of several groups of {group} heads")
    return own


def _deal_heads(dims: Dimensions, column_multiple: int, ranks: int) -> list[range]:
    """A rank has whole KV heads with all of their query heads, or some query heads of just one."""
    if ranks > dims.num_heads:
        raise _UnsplittableError(f"it has only {dims.num_heads} attention heads")
    if latent := dims.latent:
        outputs = dims.num_heads // latent.group_heads * latent.group_outputs
        multiple = 1 if outputs % column_multiple else column_multiple
        unit = latent.group_heads * multiple // math.gcd(multiple, latent.group_outputs)
        return _split(dims.num_heads, unit, ranks, "attention heads")
    group = dims.num_heads // dims.num_kv_heads
    if dims.num_heads * dims.head_size % column_multiple:
        column_multiple = 1

    def fewest(step: int) -> int:
        """The fewest heads, in steps of `step`, whose outputs make whole groups of columns."""
        counts = range(step, step * column_multiple + 1, step)
        return next(n for n in counts if n * dims.head_size % column_multiple == 0)

    if ranks <= dims.num_kv_heads:
        return _split(dims.num_heads, fewest(group), ranks, "attention heads")
    if group % fewest(1):
        raise _UnsplittableError(
            f"the query heads of one KV head do not make whole groups of {column_multiple} columns"
        )
    return [
        range(kv_head * group + own.start, kv_head * group + own.stop)
        for kv_head, sharers in enumerate(_split(ranks, 1, dims.num_kv_heads, "ranks"))
        for own in _split(group, fewest(1), len(sharers), "query heads for each KV head")
    ]


def _deal_mlp(width: int, column_multiple: int, ranks: int) -> list[range]:
    if column_multiple == 1 or width % column_multiple:
        return _split(width, 1, ranks, "MLP columns")
    for size in _GROUP_SIZES:
        largest = -(-width // (size * ranks)) * size
        is_even = size * ranks <= width and largest <= _TOLERATED_SHARE * width / ranks
        if width % size == 0 and is_even:
            return _split(width, size, ranks, "MLP columns")
    return _split(width, column_multiple, ranks, "MLP columns")


def _split(count: int, unit: int, parts: int, what: str) -> list[range]:
    """Consecutive ranges that start on multiples of `unit`. The first ones may be a unit longer."""
    each, extra = divmod(-(-count // unit), parts)
    if each == 0:
        dealt = f", which go to ranks {unit} at a time" if unit > 1 else ""
        raise _UnsplittableError(f"it has only {count} {what}{dealt}")
    edges = accumulate(((each + (part < extra)) * unit for part in range(parts)), initial=0)
    return [range(start, min(stop, count)) for start, stop in pairwise(edges)]
