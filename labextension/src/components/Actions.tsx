import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { count } from "../format";
import { useHost, useTask } from "../host";
import { type Action, hasEnded, type JobRow } from "../protocol";
import { Outcome } from "./Notice";

const UNDER_WAY = { cancel: "Cancelling…", evict: "Evicting…", resume: "Resuming…" };

export function Actions(props: { row: JobRow; toCell?: boolean; children?: ComponentChildren }) {
  const { link, pull, goToCell } = useHost();
  const job = props.row.status;
  const task = useTask();
  const [asking, ask] = useState<"cancel" | "evict" | null>(null);
  const bar = useRef<HTMLDivElement>(null);
  const moved = useRef(false);
  const question = hasEnded(job) ? null : asking;
  const toCell = props.toCell ? goToCell(props.row) : null;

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
            <span role="alert">
              {question === "cancel"
                ? "Cancel this job? It saves first, and can be resumed."
                : `Kill its worker now? It recovers, and does ${redone} again.`}
            </span>
            {button("Keep it running", () => confirm(null))}
            {button(`Yes, ${question}`, () => act(question), "preempt-danger")}
          </>
        ) : (
          <>
            {job.state === "succeeded" &&
              pull &&
              button(
                "Pull into this notebook",
                () => task.run("Pulling…", () => pull(job.id)),
                "preempt-primary",
              )}
            {hasEnded(job) && job.state !== "succeeded" && button("Resume", () => act("resume"))}
            {!hasEnded(job) && button("Cancel", () => confirm("cancel"))}
            {job.state === "running" && button("Evict as a drill", () => confirm("evict"))}
            {job.state !== "succeeded" &&
              job.checkpoint.safe &&
              pull &&
              button("Pull its checkpoint", () => task.run("Pulling…", () => pull(job.id)))}
            {toCell && button("Go to the cell", () => task.run("", toCell))}
            {props.children}
          </>
        )}
      </div>
      <Outcome task={task} />
    </>
  );
}
