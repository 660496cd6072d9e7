"""One steady clock for MPEG transport and program streams, which may be recordings joined byte by byte."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

_SECOND = 90_000  # ticks, in every such stream
_JITTER = _SECOND // 2
_LONGEST_PAUSE = 3600 * _SECOND  # of picture and sound together
_LEAP = _SECOND
_LOOKAHEAD = 64  # packets


def on_one_clock(packets: Iterable[Any], video_index: int, frame_seconds: float) -> Iterator[Any]:
    """Where the clock starts anew, all streams move by one amount, to follow the recording before."""
    stamps: dict[int, int] = {}  # each stream's last, as the file has it
    shifts: dict[int, int] = {}  # the streams cross a join one by one
    newest_shift, reached = 0, None
    for packet, ahead in _with_lookahead(packets):
        if (stamp := packet.dts) is not None:
            index = packet.stream_index
            before, shift = stamps.get(index, stamp), shifts.get(index, newest_shift)
            if abs(stamp - before) > _LEAP and _comes_back(packet, ahead, before):
                packet.pts = packet.dts = None
            else:
                reached = stamp if reached is None else reached
                fitting = range(before + shift - _JITTER, reached + _LONGEST_PAUSE)
                if stamp + shift not in fitting:
                    if stamp + newest_shift not in fitting:
                        newest_shift = reached - stamp
                    shift = newest_shift
                stamps[index], shifts[index] = stamp, shift
                length = round(frame_seconds * _SECOND) if index == video_index else packet.duration or 0
                reached = max(reached, stamp + shift + length)
                if shift:
                    packet.pts, packet.dts = None if packet.pts is None else packet.pts + shift, stamp + shift
        yield packet


def _comes_back(packet: Any, ahead: Iterable[Any], before: int) -> bool:
    """Whether a later leap of the stream returns to `before`, so that this stamp is damage and no pause."""
    same = (other for other in (packet, *ahead) if other.stream_index == packet.stream_index)
    stamps = (other.dts for other in same if other.dts is not None)
    return any(
        abs(after - stamp) > _LEAP and 0 <= after - before < min(abs(packet.dts - before), abs(after - stamp))
        for stamp, after in itertools.pairwise(stamps)
    )


def _with_lookahead(packets: Iterable[Any]) -> Iterator[tuple[Any, Iterable[Any]]]:
    ahead: collections.deque[Any] = collections.deque()
    for packet in packets:
        ahead.append(packet)
        if len(ahead) > _LOOKAHEAD:
            yield ahead.popleft(), ahead
    while ahead:
        yield ahead.popleft(), ahead
