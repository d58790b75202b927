// Every run, and every pool.

import { h, render } from "./dom.js";
import { amount, compact, count, plural } from "./format.js";
import { badge, bar, empty, heading, phaseBadge, phaseTone, quiet, stepsOf, theirs } from "./parts.js";

const ORDER = ["good", "wait", "done", "idle", "bad"];

export function homePage() {
  const [runsPart, poolsPart] = [h("section"), h("section")];
  return {
    parts: [runsPart, poolsPart],
    routes: { runs: "/api/runs", pools: "/api/pools" },
    show(replies) {
      const place = (run) => ORDER.indexOf(phaseTone(run.phase));
      const runs = replies.runs.runs.toSorted((one, other) => place(one) - place(other));
      const pools = replies.pools?.pools ?? [];
      render(
        runsPart,
        h("div", { class: "title" }, h("h1", {}, "Runs"), runs.length > 0 && h("p", {}, totals(runs))),
        runs.length
          ? h("ul", { class: "cards" }, runs.map(runCard))
          : empty(
              "This cluster has no runs yet. Make one with ",
              h("code", {}, "chain-client create-run"),
              ".",
            ),
      );
      render(
        poolsPart,
        pools.length > 0 && [heading("Mining pools"), h("ul", { class: "cards" }, pools.map(poolCard))],
      );
    },
  };
}

function totals(runs) {
  const active = runs.filter((run) => phaseTone(run.phase) === "good");
  const clients = active.reduce((sum, run) => sum + run.members, 0);
  const tokens = runs.reduce((sum, run) => sum + BigInt(run.tokens ?? 0), 0n);
  return `${active.length} of ${runs.length} under way · ${plural(clients, "client")} · ${compact(tokens)} tokens trained`;
}

function runCard(run) {
  const query = new URLSearchParams({
    id: run.run_id,
    ...(run.phase === "Closed" && { account: run.account }),
  });
  const { step, last, done } = stepsOf(run);
  const figures = run.total_steps && [
    `Step ${count(step)} of ${count(last)}`,
    run.members && plural(run.members, "client"),
    run.parameters && `${compact(run.parameters)} parameters`,
  ];
  return card(`/run?${query}`, theirs(run.run_id || '""'), phaseBadge(run.phase), [
    run.name !== "" && h("p", {}, theirs(run.name)),
    h("p", { class: "quiet about" }, theirs(run.description)),
    figures ? [bar(done, last, "Steps"), quiet(figures.filter(Boolean).join(" · "))] : null,
  ]);
}

export function poolBadge(pool) {
  if (pool.frozen) return badge("Frozen", "bad");
  if (pool.rewards) return badge("Paying rewards", "done");
  return Number(pool.room) ? badge("Open", "good") : badge("Full", "idle");
}

function poolCard(pool) {
  return card(`/pool?index=${pool.index}`, `Pool ${pool.index}`, poolBadge(pool), [
    h("p", { class: "quiet about" }, theirs(pool.metadata)),
    bar(Number(pool.deposited), Number(pool.cap), "Deposits"),
    quiet(`${amount(pool.deposited)} deposited of ${amount(pool.cap)}`),
  ]);
}

function card(href, title, state, body) {
  const top = h("div", { class: "heading" }, h("h3", {}, h("a", { href }, title)), state);
  return h("li", { class: "card" }, top, body);
}
