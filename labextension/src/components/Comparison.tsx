/** Chosen jobs side by side: their curves on one chart, and all in which they differ. */
import { useEffect, useState } from "preact/hooks";
import { messageOf, number } from "../format";
import { useHost, useTopics } from "../host";
import type { Difference } from "../protocol";
import { Chart, PALETTE } from "./Chart";
import { Notice } from "./Notice";

function useDifferences(jobs: string[]): { found?: Difference[]; error?: string } {
  const { link } = useHost();
  const [state, set] = useState({});
  useEffect(() => {
    if (link.lostSince !== null) return;
    link.ask<Difference[]>("differences", { jobs }).then(
      ({ value }) => set({ found: value }),
      (error) => set({ error: messageOf(error) }),
    );
  }, [jobs.join(), link.lostSince]);
  return state;
}

function Patch({ title, text }: { title: string; text: string }) {
  return (
    <figure class="preempt-patch">
      <figcaption>{title}</figcaption>
      <div class="preempt-lines">
        {text.split("\n").map((line) => (
          <div data-change={line[0]}>{line}</div>
        ))}
      </div>
    </figure>
  );
}

function Differences({ found, names }: { found: Difference[]; names: string[] }) {
  const plain = (name: string) => name.replace(/`/g, "");
  if (!found.length) return <p>They have the same code, values, files, options and packages.</p>;
  return (
    <>
      {found.map(({ kind, name, texts }) =>
        kind === "code" ? (
          texts.map(
            (text, n) =>
              text && (
                <Patch title={`${plain(name)}, from ${names[0]} to ${names[n]}`} text={text} />
              ),
          )
        ) : (
          <div class="preempt-difference" role="group" aria-label={plain(name)}>
            <b>{plain(name)}</b>
            {texts.map((text, n) => (
              <span title={names[n]}>
                <i style={{ background: PALETTE[n] }} />
                {text ?? "none"}
              </span>
            ))}
          </div>
        ),
      )}
    </>
  );
}

export function Comparison({ jobs }: { jobs: string[] }) {
  const names = useTopics("job", jobs).map(
    ({ value }, n) => `${value?.status.name ?? ""} (${jobs[n]})`,
  );
  const curves = useTopics("charts", jobs).map(({ value }) => value?.metrics ?? []);
  const metrics = [...new Set(curves.flat().map((series) => series.name))];
  const [choice, choose] = useState<string>();
  const metric = choice ?? metrics[0];
  const lines = curves.map((own) => own.find((series) => series.name === metric));
  const { found, error } = useDifferences(jobs);
  return (
    <div class="preempt-comparison">
      <ul aria-label="Compared jobs">
        {names.map((name, n) => {
          const last = lines[n]?.y[lines[n].y.length - 1];
          return (
            <li>
              <i style={{ background: PALETTE[n] }} />
              {name} <span class="preempt-dim">{typeof last === "number" && number(last)}</span>
            </li>
          );
        })}
      </ul>
      {metrics.length > 1 && (
        <div class="preempt-tools">
          <select
            aria-label="Metric"
            value={metric}
            onChange={(event) => choose(event.currentTarget.value)}
          >
            {metrics.map((name) => (
              <option value={name}>{name}</option>
            ))}
          </select>
        </div>
      )}
      {metric && <Chart lines={lines} title={metric} show={number} />}
      {error && <Notice kind="error">{error}</Notice>}
      {found && <Differences found={found} names={names} />}
    </div>
  );
}
