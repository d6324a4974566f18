import { Clipboard } from "@jupyterlab/apputils";
import { PathExt } from "@jupyterlab/coreutils";
import * as React from "react";
import { Facts } from "./facts";
import { type Gguf, messageOf, type Server } from "./server";

const TABS = ["Metadata", "Tensors", "Template"] as const;
const ROWS_A_PAGE = 500;

function Table({ label, columns, rows }: { label: string; columns: string[]; rows: string[][] }) {
  const [filter, setFilter] = React.useState("");
  const [limit, setLimit] = React.useState(ROWS_A_PAGE);
  const wanted = filter.trim().toLowerCase();
  const matching = rows.filter((row) => row.some((cell) => cell.toLowerCase().includes(wanted)));
  return (
    <>
      <div className="tune-lab-tools">
        <input type="search" placeholder={`Filter ${label}`} aria-label={`Filter ${label}`} value={filter} onChange={(event) => setFilter(event.target.value)} />
        <span className="tune-lab-muted" role="status">
          {wanted && `${matching.length} of `}
          {rows.length} {label}
        </span>
      </div>
      <table className={`tune-lab-${label}`}>
        <thead>
          <tr>{columns.map((column) => <th key={column} scope="col">{column}</th>)}</tr>
        </thead>
        <tbody>
          {matching.slice(0, limit).map((row, index) => (
            <tr key={index}>{row.map((cell, column) => <td key={column}>{cell}</td>)}</tr>
          ))}
        </tbody>
      </table>
      {matching.length > limit && (
        <button className="tune-lab-button" onClick={() => setLimit(limit + ROWS_A_PAGE)}>
          Show more ({matching.length - limit} left)
        </button>
      )}
    </>
  );
}

function Tensors({ gguf }: { gguf: Gguf }) {
  const shares = gguf.types.map(([name, share]) => `${share < 0.001 ? "under 0.1" : (share * 100).toFixed(1)}% ${name}`);
  return (
    <>
      {shares.length > 0 && <p>Weights by type: {shares.join(", ")}.</p>}
      <Table label="tensors" columns={["Name", "Shape", "Type", "Size"]} rows={gguf.tensors} />
    </>
  );
}

function Templates({ gguf }: { gguf: Gguf }) {
  if (gguf.templates.length === 0) {
    return <p>{gguf.problem ? "No chat template could be read." : "This file has no chat template, so a program that chats with it must supply one."}</p>;
  }
  return gguf.templates.map(([key, text]) => (
    <section key={key}>
      <div className="tune-lab-tools">
        <code>{key}</code>
        <button className="tune-lab-button" onClick={() => Clipboard.copyToSystem(text)}>
          Copy
        </button>
      </div>
      <pre>
        {/* The odd parts are Jinja's statements; the rest is what goes into the prompt. */}
        {text.split(/(\{%[^]{0,500}?%\})/).map((part, index) => (index % 2 ? <span key={index}>{part}</span> : part))}
      </pre>
    </section>
  ));
}

function Details({ gguf }: { gguf: Gguf }) {
  const [current, setCurrent] = React.useState(0);
  const step = (event: React.KeyboardEvent) => {
    const by = { ArrowRight: 1, ArrowLeft: TABS.length - 1 }[event.key];
    if (by === undefined) return;
    const next = (current + by) % TABS.length;
    setCurrent(next);
    (event.currentTarget.children[next] as HTMLElement).focus();
  };
  const tab = TABS[current];
  return (
    <>
      <Facts facts={gguf.facts} />
      <div role="tablist" onKeyDown={step}>
        {TABS.map((name, index) => (
          <button key={name} role="tab" aria-selected={name === tab} tabIndex={name === tab ? 0 : -1} onClick={() => setCurrent(index)}>
            {name}
          </button>
        ))}
      </div>
      <div role="tabpanel" aria-label={tab}>
        {tab === "Metadata" && <Table label="keys" columns={["Key", "Type", "Value"]} rows={gguf.metadata} />}
        {tab === "Tensors" && <Tensors gguf={gguf} />}
        {tab === "Template" && <Templates gguf={gguf} />}
      </div>
    </>
  );
}

export function GgufViewer({ path, server }: { path: string; server: Server }) {
  const [gguf, setGguf] = React.useState<Gguf>();
  const [error, setError] = React.useState("");
  React.useEffect(() => {
    server.get<Gguf>("gguf", [["path", path]]).then(setGguf, (failure) => setError(messageOf(failure)));
  }, [path, server]);
  const problem = error || gguf?.problem;
  return (
    <article>
      <h2>{gguf?.name || PathExt.basename(path)}</h2>
      <div className="tune-lab-muted">{gguf || error ? path : "Reading the header…"}</div>
      {problem && (
        <p className="tune-lab-problem" role="alert">
          {problem}
        </p>
      )}
      {gguf && <Details gguf={gguf} />}
    </article>
  );
}
