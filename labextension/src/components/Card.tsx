import { useState } from "preact/hooks";
import { useTopic } from "../host";
import { Actions } from "./Actions";
import { Details } from "./Details";
import { Lines } from "./Lines";
import { Absent, Lost } from "./Notice";
import { Outputs } from "./Outputs";
import { Overview } from "./Overview";

function Tail({ job }: { job: string }) {
  const lines = useTopic("tail", job).value?.lines;
  return lines?.length ? (
    <div class="preempt-lines preempt-tail">
      <Lines lines={lines} />
    </div>
  ) : null;
}

/** `saved` is the notebook's summary of the job, shown while nothing better is known. */
export function Card({ job, saved }: { job: string; saved: string }) {
  const known = useTopic("job", job);
  const row = known.value;
  const [open, setOpen] = useState(false);
  return (
    <div class="preempt-card" data-job={job} data-state={row?.status.state}>
      {row ? (
        <>
          <Overview row={row} />
          {!open && <Outputs job={job} />}
          {!open && <Tail job={job} />}
          <Actions row={row}>
            <button class="preempt-button" aria-expanded={open} onClick={() => setOpen(!open)}>
              Details
            </button>
          </Actions>
          {open && <Details row={row} />}
        </>
      ) : (
        <div class="preempt-saved">{saved}</div>
      )}
      <Absent what="job" known={known} />
      <Lost />
    </div>
  );
}
