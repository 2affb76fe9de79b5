import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { useHost, useTask, useTopic } from "../host";
import type { LogPage, LogPosition } from "../protocol";
import { Lines } from "./Lines";
import { Outcome } from "./Notice";

const MOST_LINES = 4000;

export function Log({ job }: { job: string }) {
  const { link } = useHost();
  const task = useTask();
  const [find, setFind] = useState("");
  const [held, hold] = useState<LogPage | null>(null); // What is shown while it does not follow.
  const live = useTopic("log", job, !held).value;
  const page = held ?? live;
  const box = useRef<HTMLDivElement>(null);
  const fromBottom = useRef<number | null>(null);
  const top = useRef(0);
  const height = useRef(0);
  const request = useRef(0);

  useLayoutEffect(() => {
    const node = box.current!;
    if (!held || fromBottom.current !== null) {
      node.scrollTop = node.scrollHeight - (held ? fromBottom.current! : 0);
      top.current = node.scrollTop;
      height.current = node.clientHeight;
      fromBottom.current = null;
    }
  }, [page]);

  /** A search goes on until it has found something, or has reached the start. */
  async function readBefore(before: LogPosition | null, later: LogPage["lines"]): Promise<void> {
    const own = ++request.current;
    let found: LogPage;
    do {
      found = (await link.ask<LogPage>("lines", { job, before, find })).value;
      if (own !== request.current) return;
      before = found.earlier;
    } while (before && !found.lines.length);
    const node = box.current;
    fromBottom.current = later.length && node ? node.scrollHeight - node.scrollTop : 0;
    hold({ lines: [...found.lines, ...later.slice(0, MOST_LINES)], earlier: found.earlier });
  }

  useEffect(() => {
    if (!find) return hold(null);
    const timer = setTimeout(() => task.run("Searching…", () => readBefore(null, [])), 200);
    return () => {
      clearTimeout(timer);
      request.current++;
    };
  }, [find]);

  function onScroll() {
    const node = box.current!;
    if (!held && node.clientHeight !== height.current) {
      // The box has been resized, as when a question appears above it. The user has not scrolled.
      node.scrollTop = node.scrollHeight;
      top.current = node.scrollTop;
      height.current = node.clientHeight;
      return;
    }
    const away = node.scrollHeight - node.scrollTop - node.clientHeight > 30;
    if (!held && live && away && node.scrollTop < top.current) hold(live);
  }

  function toggle() {
    request.current++;
    setFind("");
    hold(held ? null : (live ?? null));
  }

  return (
    <div class="preempt-log">
      <div class="preempt-tools">
        <input
          type="search"
          aria-label="Search the log"
          placeholder="Search the log"
          value={find}
          onInput={(event) => setFind(event.currentTarget.value)}
        />
        <button class="preempt-button" onClick={toggle}>
          {held ? "Follow" : "Pause"}
        </button>
        <button class="preempt-button" onClick={() => task.run("", () => link.download(job))}>
          Download
        </button>
      </div>
      <div
        class="preempt-lines"
        role="log"
        aria-label="Log"
        aria-live="off"
        tabIndex={0}
        ref={box}
        onScroll={onScroll}
      >
        {page?.earlier && (
          <button
            class="preempt-button"
            onClick={() => task.run("", () => readBefore(page.earlier, page.lines))}
          >
            Show earlier lines
          </button>
        )}
        {page && <Lines lines={page.lines} find={held ? find : ""} />}
        {page?.lines.length === 0 && (find ? "No line has that." : "Nothing has been printed.")}
      </div>
      <Outcome task={task} />
    </div>
  );
}
