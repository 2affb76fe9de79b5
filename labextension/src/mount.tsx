import { render } from "preact";
import chartStyle from "uplot/dist/uPlot.min.css";
import { Card } from "./components/Card";
import { Comparison } from "./components/Comparison";
import { Lost } from "./components/Notice";
import { Panel } from "./components/Panel";
import { SweepCard } from "./components/Sweep";
import { PortLink } from "./components/Worker";
import { type Host, HostContext } from "./host";
import type { Subject } from "./protocol";
import style from "./style.css";

function View({ job, sweep, port, others, saved }: Subject & { saved: string }) {
  if (!job) return <Panel />;
  if (others)
    return (
      <div class="preempt-card">
        <Comparison jobs={[job, ...others]} />
        <Lost />
      </div>
    );
  if (port) return <PortLink job={job} port={port} />;
  return sweep ? <SweepCard id={job} saved={saved} /> : <Card job={job} saved={saved} />;
}

/** Draw a card or the panel in an element. Call it again when the host changes. */
export function mount(node: HTMLElement, host: Host, subject: Subject, saved = ""): void {
  if (!document.getElementById("preempt-style")) {
    const sheet = { id: "preempt-style", textContent: chartStyle + style };
    document.head.append(Object.assign(document.createElement("style"), sheet));
  }
  render(
    <HostContext.Provider value={host}>
      {/* A click anywhere takes the focus, so that keys are not the notebook's shortcuts. And `$` is not mathematics. */}
      <div
        class="preempt tex2jax_ignore mathjax_ignore"
        data-lm-suppress-shortcuts="true"
        tabIndex={-1}
        onKeyDown={(event) => event.stopPropagation()}
      >
        <View {...subject} saved={saved} />
      </div>
    </HostContext.Provider>,
    node,
  );
}

export function unmount(node: HTMLElement): void {
  render(null, node);
}
