"""Readers and writers that stay open across a loop, and cells that use several of them at once."""

import ast
import sys
import textwrap
from typing import NamedTuple

from rigs.bundles import result_in

STEPS = 9


class Use(NamedTuple):
    before: str
    step: str  # It has `i`, and `row`: 20 KB of text, which no buffer holds back for long.
    after: str  # It leaves what is to be compared in `got`.


def _compressed(module):
    return Use(
        f"import {module}; {module}_out = {module}.open('rows.{module}', 'wt')",
        f"{module}_out.write(row)",
        f"{module}_out.close(); got = {module}.open('rows.{module}').read()",
    )


def _tar(name, mode):
    return Use(
        f"import io, tarfile; {name} = tarfile.open('{name}.tar', '{mode}')",
        f"info = tarfile.TarInfo(str(i)); info.size = len(row); "
        f"{name}.addfile(info, io.BytesIO(row.encode()))",
        f"{name}.close(); back = tarfile.open('{name}.tar', '{mode.replace('w', 'r')}')\n"
        "got = [(member.name, back.extractfile(member).read()) for member in back]",
    )


def _sqlite(name, journal, commits):
    return Use(
        f"import sqlite3; {name} = sqlite3.connect('{name}.db')\n"
        f"{name}.execute('pragma journal_mode = {journal}')\n"
        f"{name}.execute('pragma cache_size = 2')\n"  # So that uncommitted rows reach the file.
        f"{name}.execute('create table if not exists t (i, row)'); {name}.commit()",
        f"{name}.execute('insert into t values (?, ?)', (i, row))\n{commits}",
        f"{name}.commit(); got = sqlite3.connect('{name}.db').execute('select * from t').fetchall()",
    )


def _log(name, handler):
    return Use(
        f"import glob, logging.handlers; {name} = logging.getLogger('{name}')\n"
        f"{name}.addHandler({handler}); {name}.propagate = False",
        f"{name}.warning(row)",
        f"{name}.handlers[0].flush()\n"
        f"got = [(path, open(path).read()) for path in sorted(glob.glob('{name}.log*'))]",
    )


def _reader(name, making, opening, reading):
    return Use(
        f"{making}\n{name} = {opening}",
        f"seen.append(('{name}', {reading}))",
        f"got = [item for reader, item in seen if reader == '{name}']",
    )


_LINES = "''.join(f'{n} é\\r\\n' for n in range(9000))"
_ARROW = "import pyarrow as pa, pyarrow.parquet as pq\nschema = pa.schema({'row': pa.string()})\n"
_TABLE = "pa.table({'row': [row, str(i)]})"

STANDARD = {
    "plain": Use(
        "plain = open('plain.txt', 'w')",
        "plain.write(row)",
        "plain.close(); got = open('plain.txt').read()",
    ),
    "plain, with a header that is rewritten": Use(
        "headed = open('headed', 'w+b'); headed.write(b'00')",
        "headed.seek(0, 2); headed.write(row.encode()); headed.seek(0); headed.write(b'%d' % i)",
        "headed.write(b'!'); headed.close(); got = open('headed').read()",
    ),
    "gzip": _compressed("gzip"),
    "bz2": _compressed("bz2"),
    "xz": _compressed("lzma"),
    "csv in gzip": Use(
        "import csv, gzip; under = gzip.open('t.csv.gz', 'wt', newline=''); table = csv.writer(under)",
        "table.writerow([i, 'é'])",
        "under.close(); got = gzip.open('t.csv.gz').read()",
    ),
    "gzip with a byte order mark": Use(
        "import gzip; marked = gzip.open('marked.gz', 'wt', encoding='utf-16')",
        "marked.write(str(i))",
        "marked.close(); got = gzip.open('marked.gz').read()",
    ),
    "zip": Use(
        "import zipfile; zipped = zipfile.ZipFile('a.zip', 'w', zipfile.ZIP_DEFLATED)",
        "zipped.writestr(str(i), row)",
        "zipped.close(); back = zipfile.ZipFile('a.zip')\n"
        "got = [(name, back.read(name)) for name in back.namelist()]",
    ),
    "zip member": Use(
        "import zipfile; outer = zipfile.ZipFile('b.zip', 'w', zipfile.ZIP_DEFLATED)\n"
        "inner = outer.open('rows', 'w')",
        "inner.write(row.encode())",
        "inner.close(); outer.close(); got = zipfile.ZipFile('b.zip').read('rows')",
    ),
    "tar": _tar("tarred", "w"),
    "tar.gz": _tar("tarred_gz", "w:gz"),
    "tar stream": _tar("streamed", "w|gz"),
    "sqlite": _sqlite("each", "delete", "each.commit()"),
    "sqlite, one transaction": _sqlite("once", "delete", ""),
    "sqlite with a WAL": _sqlite(
        "wal", "wal", "if i == 3: wal.commit()\nif i == 6: wal.rollback()"
    ),
    "sqlite's last row": Use(
        "import sqlite3; ids = sqlite3.connect('ids.db'); adder = ids.cursor()\n"
        "adder.execute('create table if not exists t (a, b, c)')",
        "last = adder.lastrowid or 0, adder.rowcount\n"
        "adder.execute('insert into t values (?, ?, last_insert_rowid())', last); ids.commit()",
        "got = ids.execute('select * from t').fetchall()",
    ),
    "log": _log("anew", "logging.FileHandler('anew.log', 'w')"),
    "rotating log": _log(
        "rotated",
        "logging.handlers.RotatingFileHandler('rotated.log', maxBytes=50_000, backupCount=3)",
    ),
    "buffered log": _log(
        "held", "logging.handlers.MemoryHandler(4, target=logging.FileHandler('held.log'))"
    ),
}
LIBRARIES = {
    "parquet": Use(
        _ARROW + "parquet = pq.ParquetWriter('rows.parquet', schema, compression='zstd')",
        f"parquet.write_table({_TABLE})",
        "parquet.close(); got = open('rows.parquet', 'rb').read()",
    ),
    "parquet in a file object": Use(
        _ARROW + "sink = open('sunk.parquet', 'wb'); sunk = pq.ParquetWriter(sink, schema)",
        f"sunk.write_batch({_TABLE}.to_batches()[0])",
        "sunk.close(); sink.close(); got = open('sunk.parquet', 'rb').read()",
    ),
    "arrow file": Use(
        _ARROW + "ipc = pa.ipc.new_file('rows.arrow', schema)",
        f"ipc.write({_TABLE})",
        "ipc.close(); got = open('rows.arrow', 'rb').read()",
    ),
    "arrow stream": Use(
        _ARROW
        + "native = pa.OSFile('rows.arrows', 'wb'); flow = pa.ipc.new_stream(native, schema)",
        f"flow.write_table({_TABLE})",
        "flow.close(); native.close(); got = open('rows.arrows', 'rb').read()",
    ),
    "hdf5": Use(
        "import h5py; h5 = h5py.File('a.h5', 'w')\n"
        "grown = h5.create_dataset('g/grown', (0,), 'f4', maxshape=(None,), compression='gzip')",
        "grown.resize((len(grown) + 1,)); grown[-1] = i; h5[f'rows/{i}'] = row; h5.attrs['i'] = i",
        "h5.close(); back = h5py.File('a.h5')\n"
        "got = back['g/grown'][:].tolist(), [d[()] for d in back['rows'].values()], back.attrs['i']",
    ),
    "hdf5, newest format": Use(
        "import h5py; sums = h5py.File('b.h5', 'w', libver='latest').create_dataset('s', (3,), 'i4')",
        "sums[i % 3] += i",
        "sums.file.close(); got = h5py.File('b.h5')['s'][:].tolist()",
    ),
    "lmdb": Use(
        "import lmdb; store = lmdb.open('each.lmdb')",
        "with store.begin(write=True) as brief: brief.put(b'%d' % store.stat()['entries'], row.encode())",
        "got = list(store.begin().cursor())",
    ),
    "lmdb, long transactions": Use(
        "import lmdb; env = lmdb.open('long.lmdb', max_dbs=2); named = env.open_db(b'named')\n"
        "txn = env.begin(write=True)",
        "txn.put(b'all', txn.get(b'all', b'', db=named) + row.encode(), db=named)",
        "txn.commit(); got = list(env.begin(db=named).cursor())",
    ),
}
STANDARD_READERS = {
    "text, by next": _reader(
        "lines",
        f"with open('in.txt', 'w', newline='') as made: made.write({_LINES})",
        "open('in.txt')",
        "next(lines)",
    ),
    "gzip reader": _reader(
        "unzipped",
        f"import gzip\nwith gzip.open('in.gz', 'wt') as made: made.write({_LINES})",
        "gzip.open('in.gz', 'rt')",
        "next(unzipped) + unzipped.read(3000)",
    ),
    "xz reader": _reader(
        "unpacked",
        f"import lzma\nwith lzma.open('in.xz', 'wt') as made: made.write({_LINES})",
        "lzma.open('in.xz')",
        "unpacked.readline()",
    ),
    "zip reader": _reader(
        "entry",
        "import zipfile\n"
        f"with zipfile.ZipFile('in.zip', 'w', 8) as made: made.writestr('a', {_LINES})",
        "zipfile.ZipFile('in.zip').open('a')",
        "entry.read(5000)",
    ),
    "tar reader": _reader(
        "shard",
        "import tarfile\nwith tarfile.open('in.tgz', 'w:gz') as made:\n"
        "    [made.addfile(tarfile.TarInfo(str(n))) for n in range(20)]",
        "tarfile.open('in.tgz', 'r|gz')",
        "shard.next().name",
    ),
    "sqlite cursor": _reader(
        "query",
        "import sqlite3; source = sqlite3.connect('in.db')\n"
        "source.execute('create table if not exists t (n)')\n"
        "source.executemany('insert into t values (?)', zip(range(40))); source.commit()",
        "source.execute('select n from t')",
        "query.fetchmany(2)",
    ),
}
LIBRARY_READERS = {
    "parquet reader": _reader(
        "groups",
        _ARROW + "pq.write_table(pa.table({'n': range(20)}), 'in.parquet', row_group_size=2)",
        "pq.ParquetFile('in.parquet')",
        "groups.read_row_group(i).to_pylist()",
    ),
    "hdf5 reader": _reader(
        "column",
        "import h5py\nwith h5py.File('in.h5', 'w') as made: made['n'] = range(20)",
        "h5py.File('in.h5')['n']",
        "int(column[i])",
    ),
    "lmdb cursor": _reader(
        "items",
        "import lmdb; filled = lmdb.open('in.lmdb')\nwith filled.begin(write=True) as made:\n"
        "    made.cursor().putmulti([(b'%02d' % n, b'v') for n in range(20)])",
        "iter(filled.begin().cursor())",
        "next(items)",
    ),
}
# `preempt.loop` leaves these alone unless it is given them, or refuses them.
NOT_FOR_PREEMPT_LOOP = {
    "gzip in memory": Use(
        "import gzip, io; memory = io.BytesIO(); squeezed = gzip.open(memory, 'wt')",
        "squeezed.write(row)",
        "squeezed.close(); got = gzip.decompress(memory.getvalue())",
    ),
    "reader in a cache": _reader(
        "cached",
        "import os; os.makedirs('.cache', exist_ok=True)\n"
        "with open('.cache/in', 'w') as made: made.write('abcdefghijklm')",
        "open('.cache/in')",
        "cached.read(1)",
    ),
    "sqlite in memory": Use(
        "import sqlite3; brain = sqlite3.connect(':memory:'); brain.execute('create table t (i)')",
        "brain.execute('insert into t values (?)', [i])",
        "got = brain.execute('select * from t').fetchall()",
    ),
    "wave": Use(
        "import wave; sound = wave.open('a.wav', 'wb'); sound.setparams((1, 2, 8, 0, 'NONE', ''))",
        "sound.writeframesraw(row.encode())",
        "sound.close(); got = open('a.wav', 'rb').read()",
    ),
}
EXCEL = Use(
    "import pandas, zipfile; book = pandas.ExcelWriter('a.xlsx', engine='openpyxl')",
    "pandas.DataFrame({'i': [i]}).to_excel(book, sheet_name=str(i))\n"
    "book.sheets['0'].column_dimensions[chr(65 + i)].width = 9 + i",
    "book.close(); back = zipfile.ZipFile('a.xlsx')\n"
    "got = [back.read(name) for name in back.namelist() if name.startswith('xl/')]",
)
ALL = {**STANDARD, **STANDARD_READERS, **LIBRARIES, **LIBRARY_READERS}

# Each calls `step`. The last needs the `tinylib` fixture.
IN_A_CELL = f"for i in range({STEPS}):\n    step(i); tick()"
IN_PREEMPT_LOOP = (
    "import jupyter_preempt as preempt\n"
    f"list(map(lambda i: (step(i), tick()), (lambda: preempt.loop(range({STEPS}), seen=seen))()))"
)
IN_A_LIBRARY = f"import tinylib\ntinylib.Model().fit({STEPS}, step)"


def set_up(uses):
    steps = "\n".join(use.step for use in uses.values())
    return "\n".join(
        [
            "import hashlib, random\nseen, result = [], {}",
            *(use.before for use in uses.values()),
            "def step(i):\n    row = random.Random(i).randbytes(10_000).hex()",
            textwrap.indent(steps, "    "),
        ]
    )


def the_rest(uses, loop=IN_A_CELL):
    noting = "result[{!r}] = len(repr(got)), hashlib.md5(repr(got).encode()).hexdigest()"
    return "\n".join([loop, *(f"{use.after}\n{noting.format(name)}" for name, use in uses.items())])


def assert_exact(cells, uses, fate, loop=IN_A_CELL, python=sys.executable, every=2):
    """As `Cells.assert_exact`, but a failure names the files that differ."""
    code = f"{set_up(uses)}\n{the_rest(uses, loop)}"
    job = cells.bundle(code, python=python, every=every)
    found = ast.literal_eval(result_in(job.finish(fate)))
    assert found == ast.literal_eval(cells.plainly(code))
    assert job.warnings == []
    assert len(set(job.resumed_at) - {0}) > 1, job.output
    return job


def assert_refused(cells, use, loop, reason):
    """No checkpoint is taken while it is open, and so the evictions lose nothing of it."""
    code = f"{set_up({'it': use})}\n{the_rest({'it': use}, loop)}"
    job = cells.bundle(code)
    assert result_in(job.finish("6")) == cells.plainly(code)
    assert [text for text in job.warnings if "No checkpoint" in text and reason in text], job.output
    assert not set(job.resumed_at) - {0}
