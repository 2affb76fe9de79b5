import type { JobStatus } from "../protocol";
import { Charts } from "./Charts";
import { Files } from "./Files";
import { Log } from "./Log";
import { SweepOf } from "./Sweep";
import { Tabs } from "./Tabs";
import { Timeline } from "./Timeline";
import { Worker } from "./Worker";

export function Details({ job }: { job: JobStatus }) {
  const tabs = {
    Log: () => <Log job={job.id} />,
    Charts: () => <Charts job={job.id} />,
    Timeline: () => <Timeline job={job} />,
    Files: () => <Files job={job.id} />,
    Worker: () => <Worker job={job} />,
    ...(job.sweep && { Sweep: () => <SweepOf id={job.sweep!.id} /> }),
  };
  return <Tabs label="Details" tabs={tabs} />;
}
