import Anser from "anser";
import { Component, type ComponentChildren, Fragment } from "preact";
import type { LogLine } from "../protocol";

function marked(text: string, find: string): ComponentChildren {
  if (!find) return text;
  const pattern = new RegExp(`(${find.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  return text.split(pattern).map((part, index) => (index % 2 ? <mark>{part}</mark> : part));
}

/** The hue is the job's. The lightness is the theme's, so that every colour can be read. */
function coloured(text: string, find: string): ComponentChildren {
  if (!text.includes("\x1b")) return marked(text, find);
  return Anser.ansiToJson(text, { remove_empty: true }).map(({ content, fg, bg, decorations }) => (
    <span
      style={{
        color: fg && `oklch(from rgb(${fg}) var(--preempt-ink) c h)`,
        background: bg && `rgba(${bg}, 0.18)`,
        fontWeight: decorations.includes("bold") ? "bold" : undefined,
      }}
    >
      {marked(content, find)}
    </span>
  ));
}

class Text extends Component<{ text: string; find: string }> {
  shouldComponentUpdate(next: { text: string; find: string }) {
    return next.text !== this.props.text || next.find !== this.props.find;
  }

  render() {
    return <div class="preempt-line">{coloured(this.props.text, this.props.find)}</div>;
  }
}

export function Lines({ lines, find = "" }: { lines: LogLine[]; find?: string }) {
  return (
    <>
      {lines.map(([attempt, offset, text], index) => (
        <Fragment key={`${attempt} ${offset}`}>
          {(index ? lines[index - 1][0] !== attempt : attempt > 1 && (!offset || !!find)) && (
            <div class="preempt-boundary">attempt {attempt}</div>
          )}
          <Text text={text} find={find} />
        </Fragment>
      ))}
    </>
  );
}
