from itertools import pairwise

from ortprobe.measure.memory_log import Timeline
from ortprobe.report.data import Point


def points_after(count):
    timeline = Timeline()
    for index in range(count):
        timeline.add(Point(index / 4, "run", index, 0))
    return timeline.points()


def test_a_short_run_keeps_every_point():
    assert [point.handles for point in points_after(300)] == list(range(300))


def test_a_long_run_is_bounded_and_even_and_keeps_both_ends():
    for count in (400, 401, 100_000):
        points = points_after(count)
        gaps = [after.at - before.at for before, after in pairwise(points)]
        assert 200 <= len(points) <= 400
        assert (points[0].handles, points[-1].handles) == (0, count - 1)
        assert min(gaps) > 0 and max(gaps) < 2 * points[-1].at / len(points)
