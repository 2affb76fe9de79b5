/** Is it running, how far is it, and what would be lost if it died now? */
import type { ComponentChildren } from "preact";
import { count, duration, progressFacts, size } from "../format";
import { useNow } from "../host";
import { type CostSummary, type Failure, hasEnded, type JobRow, type JobStatus } from "../protocol";
import { Notice } from "./Notice";
import { Why } from "./Why";

const LAG = 60;

export function Progress({ job }: { job: JobStatus }) {
  const { step, total } = job.progress;
  const share = job.state === "succeeded" ? 100 : total ? Math.floor((100 * step) / total) : null;
  return (
    <span
      class="preempt-bar"
      role="progressbar"
      aria-label="Progress"
      aria-valuenow={share ?? undefined}
    >
      <span style={{ width: `${share ?? 0}%` }} />
    </span>
  );
}

export function lags(row: JobRow, now: number): boolean {
  return row.unsynced_since !== null && now - row.unsynced_since > LAG;
}

export function Fact({ name, children }: { name: string; children: ComponentChildren }) {
  return (
    <div>
      <dt>{name}</dt>
      <dd>{children}</dd>
    </div>
  );
}

function Spending({ cost: { spent, projected, lost, saved } }: { cost: CostSummary }) {
  const sums = {
    Spent: spent,
    Projected: projected,
    "Lost to evictions": lost,
    [(saved ?? 0) < 0 ? "More than on-demand" : "Saved against on-demand"]: saved,
  };
  return (
    <dl class="preempt-facts">
      {Object.entries(sums).map(
        ([name, sum]) => sum !== null && <Fact name={name}>${Math.abs(sum).toFixed(2)}</Fact>,
      )}
    </dl>
  );
}

function Sync({ job }: { job: JobStatus }) {
  const { latest, safe, is_ahead } = job.checkpoint;
  const { at_risk: risk, bytes_in_flight: flight, rate } = job.sync;
  const suggested = Object.entries(job.usage.suggested).map((pair) => `--${pair.join(" ")}`);
  const ahead = is_ahead ? latest : null;
  return (
    <dl class="preempt-facts">
      <Fact name="Safe checkpoint">
        {safe ? `step ${safe.step.toLocaleString()}, ${size(safe.bytes)}` : "none yet"}
      </Fact>
      {!hasEnded(job) && latest && (
        <Fact name="Latest">
          {ahead ? `step ${ahead.step.toLocaleString()}, not safe yet` : "the same"}
        </Fact>
      )}
      {risk && (
        <Fact name="At risk">
          {count(risk.steps, "step")}, {duration(risk.seconds)}
        </Fact>
      )}
      {flight > 0 && (
        <Fact name="In transfer">
          {size(flight)} to go{rate ? ` at ${size(rate)}/s` : ""}
          {ahead && (
            <progress aria-label="Transfer" max={ahead.bytes} value={ahead.bytes - flight} />
          )}
        </Fact>
      )}
      {suggested.length > 0 && (
        <Fact name="Enough for next time">
          <code>{suggested.join(" ")}</code>
        </Fact>
      )}
      {job.queue && (
        <Fact name="Queue">
          job {job.queue.id}
          {job.queue.time_left !== null && `, ${duration(job.queue.time_left)} to its limit`}
        </Fact>
      )}
    </dl>
  );
}

/** A difference between a resume and the attempt before it stands out. Agreement does not. */
function Verdict({ resume }: { resume: NonNullable<JobStatus["resume"]> }) {
  const text = resume.text[0].toUpperCase() + resume.text.slice(1);
  if (resume.outcome === "lost") return <Notice kind="error">{text}.</Notice>;
  if (resume.outcome === "differs") return <Notice kind="warn">{text}.</Notice>;
  return <div class="preempt-dim preempt-verdict">{text}</div>;
}

function Failed({ failure }: { failure: Failure }) {
  return (
    <Notice kind="error">
      <div class="preempt-failure">
        <span class="preempt-dim">{failure.place}</span>
        <code>{failure.line}</code>
        <b>{failure.error}</b>
      </div>
    </Notice>
  );
}

export function Overview({ row }: { row: JobRow }) {
  const job = row.status;
  const now = useNow();
  const trouble = job.state === "failed" ? "error" : job.state === "stopped" ? "warn" : undefined;
  return (
    <div data-state={job.state}>
      <div class="preempt-title">
        <b>{job.name}</b>
        <span class="preempt-state" role="status">
          {job.state}
        </span>
        <span class="preempt-dim">
          {job.id} on {job.profile}
        </span>
      </div>
      {job.failure && <Failed failure={job.failure} />}
      <Progress job={job} />
      <div>{progressFacts(row, now).join(" · ")}</div>
      <Sync job={job} />
      {job.protection && <div class="preempt-dim preempt-protection">{job.protection}</div>}
      {job.unprotected && <Notice kind="warn">{job.unprotected}</Notice>}
      {job.resume && job.state !== "failed" && <Verdict resume={job.resume} />}
      {job.cost && <Spending cost={job.cost} />}
      {job.stale_since !== null && (
        <Notice kind="warn">
          {job.profile} is out of reach. This is as it was {duration(now - job.stale_since)} ago.
        </Notice>
      )}
      {lags(row, now) && (
        <Notice kind="warn">
          Sync lags: a checkpoint from {duration(now - row.unsynced_since!)} ago is not safe yet.
        </Notice>
      )}
      {job.message &&
        !job.failure &&
        !job.why.some((finding) => job.message.startsWith(finding.summary)) && (
          <Notice kind={trouble}>{job.message}</Notice>
        )}
      <Why findings={job.why} kind={trouble} />
      {job.warnings.slice(-3).map((text) => (
        <Notice kind="warn">{text}</Notice>
      ))}
    </div>
  );
}
