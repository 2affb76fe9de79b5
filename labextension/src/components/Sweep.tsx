/** A sweep's members side by side: one table and one chart. */
import { useState } from "preact/hooks";
import { number, stateCounts } from "../format";
import { useHost, useTask, useTopic, useTopics } from "../host";
import { hasEnded, type SweepMember, type SweepTable } from "../protocol";
import { Chart, PALETTE } from "./Chart";
import { Absent, Lost, Notice, Outcome } from "./Notice";

const COLUMNS = 4;
const LOWER_IS_BETTER =
  /loss|err|perplex|regret|dist(ance)?\b|latency|\b(r?ms[el]e?|mae|mape|nll|ppl|[wc]er|fid|kl|ece|bp[bcd]|cost|time|seconds|brier)\b/i;

/** The view says which way it has guessed, and the user can turn it round. */
const isHigherBetter = (metric: string) => !LOWER_IS_BETTER.test(metric.replace(/_/g, " "));

function ranked(members: SweepMember[], metric: string, highest: boolean): SweepMember[] {
  const key = ({ numbers }: SweepMember) => (numbers[metric] ?? NaN) * (highest ? -1 : 1);
  const known = members.filter((member) => !isNaN(key(member)));
  return [...known.sort((a, b) => key(a) - key(b)), ...members.filter((m) => isNaN(key(m)))];
}

const shown = (value: unknown) => (typeof value === "string" ? value : JSON.stringify(value));

function Table(props: { members: SweepMember[]; metrics: string[]; drawn: string[] }) {
  const swept = Object.keys(props.members[0].sweep.values);
  // The ranked metric comes first, since a narrow view shows only the first columns.
  const [ranking, others] = [props.metrics.slice(0, 1), props.metrics.slice(1)];
  const cell = (value?: number | null) => (
    <td>{value === undefined ? "" : value === null ? "not finite" : number(value)}</td>
  );
  return (
    <div class="preempt-table" role="region" aria-label="Members" tabIndex={0}>
      <table>
        <thead>
          <tr>
            {["Job", ...ranking, ...swept, ...others, "State"].map((name) => (
              <th scope="col">{name}</th>
            ))}
          </tr>
        </thead>
        <tbody>
          {props.members.map(({ id, name, state, message, progress, sweep, numbers }) => (
            <tr key={id} data-state={state}>
              <th scope="row" title={name}>
                <i style={{ background: PALETTE[props.drawn.indexOf(id)] }} />
                <span class="preempt-wide">{sweep.name}-</span>
                {sweep.number}
              </th>
              {ranking.map((key) => cell(numbers[key]))}
              {swept.map((key) => (
                <td>{shown(sweep.values[key])}</td>
              ))}
              {others.map((key) => cell(numbers[key]))}
              <td title={message}>
                <span class="preempt-state">{state}</span>
                {state === "running" && `, step ${progress.step.toLocaleString()}`}
              </td>
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

function Actions({
  members,
  metric,
  highest,
}: {
  members: SweepMember[];
  metric: string;
  highest: boolean;
}) {
  const { link, pull } = useHost();
  const { id } = members[0].sweep;
  const task = useTask();
  const [asking, ask] = useState(false);
  const active = !members.every(hasEnded);
  const button = (label: string, busy: string, work: () => Promise<string[] | void>, kind = "") => (
    <button
      class={`preempt-button ${kind}`}
      disabled={!!task.busy}
      onClick={() => task.run(busy, work)}
    >
      {label}
    </button>
  );
  const best = typeof members[0].numbers[metric] === "number" ? members[0] : null;
  const isFinal = best?.state === "succeeded";
  // Once all have ended, the cell chooses again whenever it is run.
  const ranking = isFinal && !active ? { sweep: id, metric, highest } : undefined;
  const cancel = () => (ask(false), link.act(id, "cancel"));
  return (
    <>
      <div class="preempt-actions" role="group" aria-label="Actions of the sweep">
        {best &&
          pull &&
          button(
            isFinal ? `Pull the best, ${best.name}` : `Pull the checkpoint of ${best.name}`,
            "Pulling…",
            () => pull(best.id, isFinal, ranking),
            "preempt-primary",
          )}
        {members.some((member) => hasEnded(member) && member.state !== "succeeded") &&
          button("Retry the rest", "Resuming…", () => link.act(id, "resume"))}
        {button("Metrics as CSV", "", () => link.downloadTable(id, "metrics"))}
        {active && (
          <button class="preempt-button" onClick={() => ask(!asking)}>
            {asking ? "Keep them running" : "Cancel all"}
          </button>
        )}
        {active && asking && button("Yes, cancel all", "Cancelling…", cancel, "preempt-danger")}
      </div>
      <Outcome task={task} />
    </>
  );
}

function Comparison({ sweep }: { sweep: SweepTable }) {
  const [choice, choose] = useState<{ metric: string; highest: boolean }>();
  const metric = choice?.metric ?? sweep.metrics[0] ?? "";
  const highest = choice?.highest ?? isHigherBetter(metric);
  const members = ranked(sweep.members, metric, highest);
  // By id, so that a member keeps its colour when the order changes.
  const drawn = members
    .slice(0, PALETTE.length)
    .map((member) => member.id)
    .sort();
  const lines = useTopics("charts", drawn).map(({ value }) =>
    value?.metrics.find((series) => series.name === metric),
  );
  const others = sweep.metrics.filter((name) => name !== metric);
  const { id, name } = members[0].sweep;
  return (
    <div class="preempt-sweep">
      <div class="preempt-title">
        <b>{name}</b>
        <span role="status">{stateCounts(sweep.members)}</span>
        <span class="preempt-dim">sweep {id}</span>
      </div>
      {sweep.warnings.map((text) => (
        <Notice kind="warn">{text}</Notice>
      ))}
      {metric && (
        <div class="preempt-tools">
          Best is the
          <select
            aria-label="Direction"
            value={highest ? "highest" : "lowest"}
            onChange={({ currentTarget: { value } }) =>
              choose({ metric, highest: value === "highest" })
            }
          >
            <option>lowest</option>
            <option>highest</option>
          </select>
          <select
            aria-label="Metric"
            value={metric}
            onChange={({ currentTarget: { value } }) =>
              choose({ metric: value, highest: isHigherBetter(value) })
            }
          >
            {sweep.metrics.map((name) => (
              <option value={name}>{name}</option>
            ))}
          </select>
        </div>
      )}
      <Table
        members={members}
        drawn={drawn}
        metrics={metric ? [metric, ...others].slice(0, COLUMNS) : []}
      />
      {lines.some(Boolean) && (
        <Chart
          lines={lines}
          title={members.length > drawn.length ? `${metric}, of the best ${drawn.length}` : metric}
          show={number}
        />
      )}
      <Actions members={members} metric={metric} highest={highest} />
    </div>
  );
}

export function SweepOf({ id, saved = "" }: { id: string; saved?: string }) {
  const known = useTopic("sweep", id);
  return (
    <>
      {known.value ? <Comparison sweep={known.value} /> : <div class="preempt-saved">{saved}</div>}
      <Absent what="sweep" known={known} />
    </>
  );
}

export function SweepCard({ id, saved }: { id: string; saved: string }) {
  return (
    <div class="preempt-card" data-job={id}>
      <SweepOf id={id} saved={saved} />
      <Lost />
    </div>
  );
}
