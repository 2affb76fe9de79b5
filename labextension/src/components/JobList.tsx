import { useState } from "preact/hooks";
import { duration, number, progressFacts, size } from "../format";
import { useHost, useNow } from "../host";
import { hasEnded, type JobRow } from "../protocol";
import { PALETTE } from "./Chart";
import { lags, Progress } from "./Overview";

const AT_A_TIME = 50;
const FILTERS: Record<string, (row: JobRow) => boolean> = {
  All: () => true,
  Active: ({ status }) => !hasEnded(status),
  Succeeded: ({ status }) => status.state === "succeeded",
  Failed: ({ status }) => status.state === "failed",
  Stopped: ({ status }) => ["stopped", "cancelled"].includes(status.state),
};

function Entry({ row, now }: { row: JobRow; now: number }) {
  const job = row.status;
  const active = !hasEnded(job);
  const facts = [
    ...progressFacts(row, now),
    row.metric ? `${row.metric[0]} ${number(row.metric[1])}` : "",
    size(row.disk),
    job.stale_since ? `last heard ${duration(now - job.stale_since)} ago` : "",
    lags(row, now) ? "sync lags" : "",
    active ? "" : `submitted ${duration(now - job.created).split(" ")[0]} ago`,
  ];
  return (
    <>
      <span class="preempt-title">
        <b>{job.name}</b>
        <span class="preempt-state">{job.state}</span>
      </span>
      {active && job.progress.total && <Progress job={job} />}
      <span class="preempt-facts-line">{facts.filter(Boolean).join(" · ")}</span>
      {job.message && <span class="preempt-clipped">{job.message}</span>}
    </>
  );
}

function moveFocus(event: KeyboardEvent) {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const entries = [...(event.currentTarget as Element).querySelectorAll<HTMLElement>("[data-job]")];
  const next = step && entries[entries.indexOf(event.target as HTMLElement) + step];
  if (next) {
    event.preventDefault();
    next.focus();
  }
}

interface Props {
  rows: JobRow[];
  chosen?: string;
  choose: (job: string) => void;
  compare: (jobs: string[]) => void;
}

/** While jobs are being picked, a click on one adds it or takes it out. */
function Picking(props: {
  picked: string[] | null;
  pick: (jobs: string[] | null) => void;
  compare: Props["compare"];
}) {
  const { picked, pick } = props;
  return (
    <div class="preempt-tools preempt-picking">
      {picked && (
        <button
          class="preempt-button preempt-primary"
          disabled={picked.length < 2}
          onClick={() => props.compare(picked)}
        >
          {picked.length < 2 ? "Pick two or more" : `Compare ${picked.length} jobs`}
        </button>
      )}
      <button class="preempt-button" onClick={() => pick(picked ? null : [])}>
        {picked ? "Done" : "Compare jobs…"}
      </button>
    </div>
  );
}

export function JobList(props: Props) {
  const [picked, pick] = useState<string[] | null>(null);
  const toggle = (jobs: string[], job: string) =>
    pick(
      jobs.includes(job)
        ? jobs.filter((other) => other !== job)
        : [...jobs, job].slice(-PALETTE.length),
    );
  const { notebook } = useHost();
  const now = useNow(5);
  const [search, setSearch] = useState("");
  const [filter, setFilter] = useState("All");
  const [most, setMost] = useState(AT_A_TIME);
  const words = search.toLowerCase().split(/\s+/);
  const found = props.rows.filter((row) => {
    const { name, id, profile, state } = row.status;
    const text = `${name} ${id} ${profile} ${state} ${row.notebook.split("/").pop()}`.toLowerCase();
    return FILTERS[filter](row) && words.every((word) => text.includes(word));
  });
  const own = found.filter((row) => notebook && row.notebook === notebook);
  const groups = {
    "This notebook": own,
    [own.length ? "Other jobs" : "Jobs"]: found.filter((row) => !own.includes(row)),
  };
  return (
    <div class="preempt-list">
      <div class="preempt-tools">
        <input
          type="search"
          aria-label="Search jobs"
          placeholder="Search jobs"
          value={search}
          onInput={(event) => setSearch(event.currentTarget.value)}
        />
        <select aria-label="Filter jobs" onChange={(event) => setFilter(event.currentTarget.value)}>
          {Object.keys(FILTERS).map((name) => (
            <option>{name}</option>
          ))}
        </select>
      </div>
      <div class="preempt-entries" onKeyDown={moveFocus}>
        {Object.entries(groups).map(
          ([title, rows]) =>
            rows.length > 0 && (
              <div role="group" aria-label={title}>
                <div class="preempt-heading">
                  {title} <span class="preempt-dim">{rows.length.toLocaleString()}</span>
                </div>
                {rows.slice(0, most).map((row) => (
                  <button
                    key={row.status.id}
                    data-job={row.status.id}
                    data-state={row.status.state}
                    aria-current={!picked && row.status.id === props.chosen}
                    aria-pressed={picked?.includes(row.status.id)}
                    onClick={() =>
                      picked ? toggle(picked, row.status.id) : props.choose(row.status.id)
                    }
                  >
                    <Entry row={row} now={now} />
                  </button>
                ))}
                {rows.length > most && (
                  <button class="preempt-button" onClick={() => setMost(most + 4 * AT_A_TIME)}>
                    Show more
                  </button>
                )}
              </div>
            ),
        )}
        {!found.length && <p class="preempt-dim">No job fits.</p>}
      </div>
      {props.rows.length > 1 && <Picking picked={picked} pick={pick} compare={props.compare} />}
    </div>
  );
}
