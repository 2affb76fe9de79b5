/** All jobs. Where it is narrow, as in the sidebar, a job takes the place of the list. */
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { useHost, useTopic } from "../host";
import type { JobRow } from "../protocol";
import { Actions } from "./Actions";
import { Comparison } from "./Comparison";
import { Details } from "./Details";
import { JobList } from "./JobList";
import { Nodes } from "./Nodes";
import { Lost, Notice } from "./Notice";
import { Overview } from "./Overview";
import { Tabs } from "./Tabs";

function FirstSubmit() {
  return (
    <div class="preempt-empty">
      <b>No jobs yet</b>
      <p>Load the extension at the top of a notebook:</p>
      <code>%load_ext jupyter_preempt</code>
      <p>Then put one line above your training loop, and run the cell:</p>
      <code>{"%%preempt_submit\nfor epoch in range(10):\n    ..."}</code>
      <p>The job goes on when you close this page, and resumes after every eviction.</p>
    </div>
  );
}

function Chosen({ listed, back }: { listed: JobRow; back: () => void }) {
  const row = useTopic("job", listed.status.id).value ?? listed;
  return (
    <div class="preempt-chosen">
      <button class="preempt-button preempt-back" onClick={back}>
        ‹ All jobs
      </button>
      <Overview row={row} />
      <Actions row={row} inTheList />
      <Details row={row} />
    </div>
  );
}

function Jobs({ rows }: { rows: JobRow[] }) {
  const { notebook, memory } = useHost();
  const [own, setOwn] = useState<string>();
  const id = memory ? memory.get() : own;
  const choose = memory?.set ?? setOwn;
  const [compared, compare] = useState<string[] | null>(null);
  const chosen = rows.find((row) => row.status.id === id);
  const box = useRef<HTMLDivElement>(null);
  const last = useRef(id);

  const [narrow, setNarrow] = useState(true);

  useLayoutEffect(() => {
    const node = box.current!;
    const sizes = new ResizeObserver(() => node.clientWidth && setNarrow(node.clientWidth < 600));
    sizes.observe(node);
    return () => sizes.disconnect();
  }, []);

  // What had the focus has just been hidden.
  useLayoutEffect(() => {
    if (id === last.current) return;
    compare(null);
    const target = id ? ".preempt-back" : `[data-job="${last.current}"]`;
    box.current?.querySelector<HTMLElement>(target)?.focus();
    last.current = id;
  }, [id]);

  const first = rows.find((row) => row.notebook === notebook) ?? rows[0];
  const shown = compared ? undefined : (chosen ?? (narrow ? undefined : first));
  return (
    <div class="preempt-jobs" data-open={!!(chosen ?? compared)} data-narrow={narrow} ref={box}>
      <JobList
        rows={rows}
        chosen={shown?.status.id}
        choose={(job) => (compare(null), choose(job))}
        compare={compare}
      />
      {shown && <Chosen key={shown.status.id} listed={shown} back={() => choose(undefined)} />}
      {compared && (
        <div class="preempt-chosen">
          <button class="preempt-button preempt-back" onClick={() => compare(null)}>
            ‹ All jobs
          </button>
          <Comparison jobs={compared} />
        </div>
      )}
    </div>
  );
}

export function Panel() {
  const { value: jobs, error } = useTopic("jobs");
  const tabs = {
    Jobs: () => jobs && (jobs.rows.length ? <Jobs rows={jobs.rows} /> : <FirstSubmit />),
    Nodes: () => <Nodes />,
  };
  return (
    <div class="preempt-panel">
      <Lost />
      {[error, ...(jobs?.unreadable.slice(0, 3) ?? [])].map(
        (text) => text && <Notice kind="error">{text}</Notice>,
      )}
      <Tabs label="Views" tabs={tabs} />
    </div>
  );
}
