"""No size changes a result inside a library's loop, and what shared memory goes on sharing it."""

import pytest

pytestmark = pytest.mark.usefixtures("tinylib")


def test_a_change_deep_in_a_large_container_is_kept(cells):
    cells.assert_exact(
        """
        import array, collections, tinylib
        from fate import digest
        class Row:
            def __init__(self): self.uses = 0
        rows = [{"w": 1.0, "tags": []} for _ in range(2400)]
        objects = tuple(Row() for _ in range(2400))
        table = {row: [0] for row in objects}
        recent = collections.deque([n] for n in range(2400))
        counts, raw = array.array("i", range(2400)), bytearray(2400)
        numbers = [n for n in range(2400)] + [iter(range(9))]
        def callback(n):
            at = 2390 + n
            rows[at]["w"] /= 2; rows[at]["tags"].append(n); objects[at].uses += 1; rows[n] = rows[at]
            table[objects[at]][0] += 1; recent[at].append(next(numbers[-1])); counts[at] = raw[at] = 1
        tinylib.Model().fit(4, callback)
        result = [digest(v) for v in (rows, [o.uses for o in objects], [*table.values()], [*recent], counts, raw)]
        result.append(rows[0] is rows[2390])
        """,
        fate="3n",
    )


def test_tensors_and_arrays_that_share_memory_go_on_doing_so(cells):
    """torch's options are here too, to spare another job its import."""
    cells.assert_exact(
        """
        import multiprocessing, os, numpy as np, torch, tinylib
        still, small, later, shared = torch.zeros(600_000), torch.zeros(3), torch.zeros(9), torch.zeros(4).share_memory_()
        alias, small_alias = still.numpy(), small.numpy()[1:]
        array = np.zeros(8); lent = torch.from_numpy(array[2:])
        raw = multiprocessing.RawArray("d", 3); raw_view = np.frombuffer(raw)
        torch.set_printoptions(precision=1); torch.hub.set_dir("/hub"); torch.backends.cuda.enable_flash_sdp(False)
        setattr(torch.backends.cudnn, "benchmark", True)
        fixed = np.frombuffer(bytes(8)); made = {}
        data = [{"x": torch.zeros(2), "y": np.zeros(3)} for _ in range(2400)]
        def callback(n):
            if not made: made.update(view=later.numpy(), part=array[:4], tensor=torch.from_numpy(raw_view))
            if n == 0: made.update(inside=data[7]["y"][1:], of_a_row=data[8]["x"].numpy()[1:])
            if n == 3: made["inside"] += 1; made["of_a_row"] += 1
            data[2000 + n]["x"].data[0] = n + 1; data[2000]["y"][n % 3] += 1; data[9]["y"][0] = n % 2 == 0
            alias[300_000 + n] = n + 1; small_alias[0] += 1; lent[0] += 1; array[3] += 2
            made["view"][n] = 1; later[8] += 1; made["part"][0] += 1; made["tensor"][2] += 1
            if not os.fork():
                shared.numpy()[n % 4] += 1; raw[0] += 1; os._exit(0)
            os.wait()
        tinylib.Model().fit(4, callback)
        result = [still.sum().item(), alias.sum().item(), list(raw), shared.is_shared()]
        result += [str(torch.tensor(1 / 3)), torch.hub.get_dir(), torch.backends.cudnn.benchmark, torch.backends.cuda.flash_sdp_enabled()]
        result += [(n, r["x"].tolist(), r["y"].tolist()) for n, r in enumerate(data) if r["x"].any() or r["y"].any()]
        result += [v.tolist() for v in (small, small_alias, array, lent, later, shared, raw_view, fixed, *made.values())]
        """,
        fate="2n",
    )


def test_data_that_a_repeated_set_up_makes_otherwise_is_told_of(cells):
    job = cells.bundle("""
        import numpy as np, tinylib
        class Model(tinylib.Model):
            fit = lambda self: self.run(range(3), self.set_up())
            def set_up(self): self.rows = [np.random.default_rng().random(2) for _ in range(1000)]
        result = Model().fit()
    """)
    job.finish("2n")
    assert len(job.warnings) == 1 and "other data" in job.warnings[0]
