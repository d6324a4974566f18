import * as React from "react";

export function Facts({ facts }: { facts: [label: string, value: string][] }) {
  return (
    <dl className="tune-lab-facts">
      {facts.map(([label, value]) => (
        <div key={label}>
          <dt>{label}</dt>
          <dd>{value}</dd>
        </div>
      ))}
    </dl>
  );
}
