import { clock, count, duration } from "../format";
import { useTopic } from "../host";
import type { JobStatus } from "../protocol";

export function Timeline({ job }: { job: JobStatus }) {
  const spans = useTopic("charts", job.id).value?.timeline.filter((span) => span.from) ?? [];
  const end = Math.max(job.created + 1, ...spans.map((span) => span.to ?? 0));
  const at = (time: number) => (100 * Math.max(0, time - job.created)) / (end - job.created);
  const reason = (number: number) => job.attempts[number - 1]?.reason ?? "running";
  const label = `${count(spans.length, "attempt")} over ${duration(end - job.created)}`;
  return (
    <>
      <svg class="preempt-timeline" role="img" aria-label={label}>
        <line class="preempt-waiting" x1="0" x2="100%" y1="19" y2="19" />
        {spans.map(({ number, from, to, checkpoints }) => (
          <g data-state={reason(number)}>
            <rect x={`${at(from!)}%`} width={`${at(to!) - at(from!)}%`} y="14" height="10" rx="2" />
            {checkpoints.map(([step, time]) => (
              <circle cx={`${at(time)}%`} cy="30" r="2.5">
                <title>Checkpoint at step {step}</title>
              </circle>
            ))}
            {["evicted", "crashed"].includes(reason(number)) && (
              <text x={`${at(to!)}%`} y="10" text-anchor="middle">
                ▼
              </text>
            )}
          </g>
        ))}
        {job.steered.map(({ step, time }) => (
          <text class="preempt-steer" x={`${Math.min(100, at(time))}%`} y="10" text-anchor="middle">
            ◆<title>A cell ran after step {step}</title>
          </text>
        ))}
      </svg>
      <div class="preempt-scale preempt-dim">
        <span>{clock(job.created)}</span>
        <span>{clock(end)}</span>
      </div>
      <div class="preempt-dim">
        ▼ eviction &ensp; ● checkpoint{job.steered.length > 0 && <> &ensp; ◆ exec</>}
      </div>
      {job.steered.map(({ step, code }) => (
        <figure class="preempt-patch">
          <figcaption>◆ After step {step.toLocaleString()}</figcaption>
          <div class="preempt-lines">{code}</div>
        </figure>
      ))}
      <ol class="preempt-attempts">
        {[...job.attempts].reverse().map((attempt) => (
          <li data-state={reason(attempt.number)}>
            <b>Attempt {attempt.number}</b>{" "}
            <span class="preempt-state">{reason(attempt.number)}</span>
            <div class="preempt-dim">
              {duration(attempt.seconds)} on {attempt.host ?? "an unknown host"}
              {attempt.first_step !== null &&
                `, steps ${attempt.first_step} to ${attempt.last_step ?? attempt.first_step}`}
            </div>
            <div class="preempt-dim">
              {job.resumes.find((resume) => resume.attempt === attempt.number)?.text}
            </div>
          </li>
        ))}
      </ol>
      {job.notes.map((note) => (
        <p class="preempt-dim">Said at the submit: {note}</p>
      ))}
    </>
  );
}
