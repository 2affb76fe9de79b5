import type { JobRow } from "../protocol";
import { Charts } from "./Charts";
import { Files } from "./Files";
import { Log } from "./Log";
import { Outputs } from "./Outputs";
import { SweepOf } from "./Sweep";
import { Tabs } from "./Tabs";
import { Timeline } from "./Timeline";
import { Worker } from "./Worker";

export function Details({ row }: { row: JobRow }) {
  const job = row.status;
  const tabs = {
    Log: () => <Log job={job.id} />,
    Charts: () => <Charts job={job.id} />,
    Timeline: () => <Timeline job={job} />,
    Files: () => <Files job={job.id} />,
    Output: () => (
      <Outputs job={job.id} empty="Plots and tables that the cell displays appear here." />
    ),
    Worker: () => <Worker row={row} />,
    ...(job.sweep && { Sweep: () => <SweepOf id={job.sweep!.id} /> }),
  };
  return <Tabs label="Details" tabs={tabs} />;
}
