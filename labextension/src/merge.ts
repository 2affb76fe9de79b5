/** Applies news to what is known of a topic. Most topics are told whole each time. */
import type {
  JobListUpdate,
  JobRow,
  Jobs,
  LogPage,
  LogUpdate,
  Outputs,
  OutputsUpdate,
} from "./protocol";

const KEPT_LINES = { log: 400, tail: 6 };

function mergeJobs(known: Jobs | undefined, news: JobListUpdate): Jobs {
  const rows = new Map<string, JobRow>();
  for (const row of [...(news.whole ? [] : (known?.rows ?? [])), ...news.rows]) {
    rows.set(row.status.id, row);
  }
  news.gone.forEach((id) => rows.delete(id));
  const sorted = [...rows.values()].sort((a, b) => b.status.created - a.status.created);
  return { rows: sorted, unreadable: news.unreadable };
}

function mergeLog(known: LogPage | undefined, news: LogUpdate, most: number): LogPage {
  if (news.whole || !known) return news;
  if (!news.lines.length) return known;
  const [attempt, offset] = news.lines[0];
  const before = known.lines.filter(([a, o]) => a < attempt || (a === attempt && o < offset));
  const all = [...before, ...news.lines];
  const lines = all.slice(-most);
  return { lines, earlier: all.length > most ? [lines[0][0], lines[0][1]] : known.earlier };
}

function mergeOutputs(known: Outputs | undefined, news: OutputsUpdate): Outputs {
  const all = new Map([...(known?.outputs ?? []), ...news.changed].map((one) => [one.key, one]));
  return { outputs: news.keys.flatMap((key) => all.get(key) ?? []), earlier: news.earlier };
}

export function merge(key: string, known: unknown, news: unknown): unknown {
  const [kind] = key.split("/");
  if (kind === "jobs") return mergeJobs(known as Jobs, news as JobListUpdate);
  if (kind === "outputs") return mergeOutputs(known as Outputs, news as OutputsUpdate);
  if (kind === "log" || kind === "tail") {
    return mergeLog(known as LogPage, news as LogUpdate, KEPT_LINES[kind]);
  }
  return news;
}
