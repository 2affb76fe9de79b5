import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { count } from "../format";
import { useHost, useTask } from "../host";
import { type Action, hasEnded, type JobRow } from "../protocol";
import { Outcome } from "./Notice";

const UNDER_WAY = {
  cancel: "Cancelling…",
  evict: "Evicting…",
  resume: "Resuming…",
  remove: "Removing…",
};

export function Actions(props: { row: JobRow; inTheList?: boolean; children?: ComponentChildren }) {
  const { link, pull, goOn, goToCell } = useHost();
  const job = props.row.status;
  const task = useTask();
  const [asking, ask] = useState<"cancel" | "evict" | "remove" | null>(null);
  const bar = useRef<HTMLDivElement>(null);
  const moved = useRef(false);
  const question = hasEnded(job) === (asking === "remove") ? asking : null;
  const toCell = props.inTheList ? goToCell(props.row) : null;

  // The button that had the focus has just gone.
  useLayoutEffect(() => {
    if (moved.current) bar.current?.focus();
    moved.current = false;
  });

  function confirm(action: typeof asking) {
    moved.current = true;
    ask(action);
  }

  function act(action: Action) {
    confirm(null);
    task.run(UNDER_WAY[action], () => link.act(job.id, action));
  }

  const button = (label: string, onClick: () => void, kind = "") => (
    <button class={`preempt-button ${kind}`} disabled={!!task.busy} onClick={onClick}>
      {label}
    </button>
  );
  const redone = count(job.sync.at_risk?.steps ?? 0, "step");
  const questions = {
    cancel: "Cancel this job? It saves first, and can be resumed.",
    evict: `Kill its worker now? It recovers, and does ${redone} again.`,
    remove: "Delete this job, with its checkpoints and results? That cannot be undone.",
  };
  const step = job.failure && !job.sweep ? job.checkpoint.safe?.step : undefined;
  const canGoOn = goOn && step !== undefined && props.row.cell;
  return (
    <>
      <div
        class="preempt-actions"
        role="group"
        aria-label="Actions"
        tabIndex={-1}
        ref={bar}
        onKeyDown={(event) => event.key === "Escape" && confirm(null)}
      >
        {question ? (
          <>
            <span role="alert">{questions[question]}</span>
            {button(question === "remove" ? "Keep it" : "Keep it running", () => confirm(null))}
            {button(`Yes, ${question}`, () => act(question), "preempt-danger")}
          </>
        ) : (
          <>
            {job.state === "succeeded" &&
              pull &&
              button(
                "Pull into this notebook",
                () => task.run("Pulling…", () => pull(job.id, true)),
                "preempt-primary",
              )}
            {canGoOn &&
              button(
                `Go on from step ${step.toLocaleString()} with the mended cell`,
                () => task.run("", () => goOn(props.row)),
                "preempt-primary",
              )}
            {hasEnded(job) &&
              job.state !== "succeeded" &&
              button(job.failure ? "Resume with the old code" : "Resume", () => act("resume"))}
            {!hasEnded(job) && button("Cancel", () => confirm("cancel"))}
            {job.state === "running" && button("Evict as a drill", () => confirm("evict"))}
            {job.state !== "succeeded" &&
              job.checkpoint.safe &&
              pull &&
              button("Pull its checkpoint", () => task.run("Pulling…", () => pull(job.id, false)))}
            {toCell && button("Go to the cell", () => task.run("", toCell))}
            {props.inTheList && hasEnded(job) && button("Remove", () => confirm("remove"))}
            {props.children}
          </>
        )}
      </div>
      {step !== undefined && !canGoOn && (
        <p class="preempt-dim">
          To go on from step {step.toLocaleString()} with the mended code, submit it with{" "}
          <code>--from {job.id}</code>.
        </p>
      )}
      <Outcome task={task} />
    </>
  );
}
