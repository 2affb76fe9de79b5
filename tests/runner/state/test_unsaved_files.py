"""A job never goes on with a file that has lost data: it takes no checkpoint, and says why."""

import pytest
from rigs import open_files
from rigs.open_files import IN_A_CELL, IN_A_LIBRARY, IN_PREEMPT_LOOP, NOT_FOR_PREEMPT_LOOP, Use

READ = "got = open('out', 'rb').read()"
C_STREAM = Use(
    "import ctypes; libc = ctypes.CDLL(None); libc.fopen.restype = ctypes.c_size_t\n"
    "stream = libc.fopen(b'out', b'w'); del libc",
    "ctypes.CDLL(None).fputs(b'%d' % i, ctypes.c_void_p(stream))",
    f"ctypes.CDLL(None).fclose(ctypes.c_void_p(stream)); {READ}",
)
PIPE = Use(
    "import subprocess; sink = subprocess.Popen('cat > out', shell=True, stdin=subprocess.PIPE)\n"
    "import os\nwhile not os.path.exists('out'): pass",
    "sink.stdin.write(row.encode())",
    f"sink.communicate(); {READ}",
)
PICKLER = Use(
    "import pickle; file = open('out', 'wb'); pickler = pickle.Pickler(file)",
    "pickler.dump([i, 'the same text'])",
    f"file.close(); {READ}",
)
OPENED_LATE = Use(
    "files = []",
    "if not files: files.append(open('out', 'w'))\nfiles[0].write(row)",
    f"files[0].close(); {READ}",
)
TEMPORARY = Use(
    "import tempfile; spool = tempfile.NamedTemporaryFile('w+')",
    "spool.write(row)",
    "spool.seek(0); got = spool.read()",
)
DESCRIPTOR = Use(
    "import os; number = os.open('out.log', os.O_WRONLY | os.O_CREAT | os.O_APPEND)",
    "os.write(number, b'%d' % i)",
    "got = open('out.log').read()",
)
HDF5_IN_A_FILE_OBJECT = Use(
    "import h5py; file = open('out', 'w+b'); h5 = h5py.File(file, 'w')",
    "h5[str(i)] = i",
    "h5.close(); file.close(); got = list(h5py.File('out'))",
)


def transaction(connect, value="?"):
    return Use(
        f"import sqlite3\nclass Own(sqlite3.Connection): pass\ndb = {connect}\n"
        "db.execute('pragma journal_mode = wal'); db.execute('create table if not exists t (i, j)')",
        f"db.execute('insert into t values (1, {value})', [i])",
        "db.commit(); got = db.execute('select count(*) from t').fetchall()",
    )


UNRECORDED = transaction("sqlite3.connect('out', factory=Own)")
VARYING = transaction("sqlite3.connect('out')", "? + random()")
WRITTEN = "out is being written by"


def slow(*values, name):
    return pytest.param(*values, id=name, marks=pytest.mark.soak)


@pytest.mark.parametrize(
    ("use", "loop", "reason"),
    [
        pytest.param(C_STREAM, IN_A_CELL, WRITTEN, id="a C library's stream"),
        pytest.param(PIPE, IN_PREEMPT_LOOP, WRITTEN, id="another program"),
        pytest.param(PICKLER, IN_A_LIBRARY, f"{WRITTEN} a pickle.Pickler", id="over a plain file"),
        pytest.param(UNRECORDED, IN_PREEMPT_LOOP, WRITTEN, id="an unrecorded transaction"),
        slow(C_STREAM, IN_A_LIBRARY, WRITTEN, name="a C library's stream, in a library"),
        slow(PIPE, IN_A_CELL, "`sink` holds a stream", name="another program, in a cell"),
        slow(OPENED_LATE, IN_PREEMPT_LOOP, WRITTEN, name="opened inside preempt.loop"),
        slow(NOT_FOR_PREEMPT_LOOP["wave"], IN_PREEMPT_LOOP, "a wave.Wave_write", name="wave"),
        slow(TEMPORARY, IN_A_CELL, "a temporary file", name="a temporary file"),
        slow(DESCRIPTOR, IN_A_CELL, "out.log is being written", name="a bare descriptor"),
        slow(HDF5_IN_A_FILE_OBJECT, IN_PREEMPT_LOOP, "driver fileobj", name="HDF5 in an object"),
        slow(VARYING, IN_A_CELL, "random numbers", name="a transaction that would differ"),
    ],
)
def test_a_writer_that_cannot_be_saved_refuses_checkpoints(cells, tinylib, use, loop, reason):
    open_files.assert_refused(cells, use, loop, reason)


def test_a_c_library_s_log_is_flushed_and_named(cells):
    job = cells.bundle("""
        import ctypes
        libc = ctypes.CDLL(None); libc.fopen.restype = ctypes.c_size_t
        stream = libc.fopen(b"solver.log", b"a"); libc.fputs(b"held back", ctypes.c_void_p(stream))
        del libc
        for i in range(3):
            tick()
        result = open("solver.log").read()
    """)
    assert "RESULT 'held back'" in job.finish("2n")
    assert job.resumed_at == [2] and "solver.log is kept open by" in job.warnings[0]
