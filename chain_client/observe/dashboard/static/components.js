// Components that several pages share.

import { h, render } from "./dom.js";
import { printable, shortKey } from "./format.js";

const PHASES = {
  Uninitialized: ["Not started", "idle"],
  WaitingForMembers: ["Waiting for members", "wait"],
  Warmup: ["Warming up", "good"],
  RoundTrain: ["Training", "good"],
  RoundWitness: ["Training", "good"],
  Cooldown: ["Cooling down", "good"],
  Paused: ["Paused", "wait"],
  Finished: ["Finished", "done"],
  Closed: ["Closed", "idle"],
  Unreadable: ["Unreadable", "bad"],
};
const PUBLIC_CLUSTERS = ["mainnet-beta", "devnet", "testnet"];

export const badge = (text, tone) => h("span", { class: `badge ${tone}` }, text);
export const phaseBadge = (phase) => badge(...PHASES[phase]);
export const phaseTone = (phase) => PHASES[phase][1];
export const empty = (...text) => h("p", { class: "empty" }, text);
export const muted = (...text) => h("span", { class: "muted" }, text);
export const card = (id, ...body) => h("section", { class: "card", id }, body);
export const heading = (...parts) => h("div", { class: "heading" }, parts);
export const link = (href, ...text) => h("a", { href, rel: "noreferrer" }, text);

/** Text from the chain, isolated so that it cannot change the direction of the text around it. */
export const untrusted = (text) => h("bdi", {}, printable(text));

/** A run takes steps 1 to `total_steps` - 1, and has finished when it reaches `total_steps`. */
export function stepProgress(run) {
  const last = run.total_steps - 1;
  return { step: Math.min(run.step, last), last, done: Math.max(run.step - 1, 0) };
}

export function pageTitle(title, state, subtitle) {
  return h("div", { class: "title" }, h("h1", {}, title), state, h("p", {}, subtitle));
}

export function bar(value, max, label) {
  return h("progress", { value: Math.min(value, max), max: max || 1, "aria-label": label });
}

export function tile(label, value, note = null) {
  return h("div", { class: "tile" }, h("dt", {}, label), h("dd", {}, h("b", {}, value), muted(note)));
}

/** A card of labels and values. A row whose value is null is left out. */
export function detailsCard(rows) {
  const present = Object.entries(rows).filter(([, value]) => value !== null);
  const items = present.map(([label, value]) => [h("dt", {}, label), h("dd", {}, value)]);
  return card("details", heading(h("h2", {}, "Details")), h("dl", {}, items));
}

/** Each column is `[title, class, cell]`. Those of the class `wide` are left out on a phone. */
export function table(label, columns, rows, isOwn = () => false) {
  const head = columns.map(([title, kind]) => h("th", { scope: "col", class: kind }, title));
  const cells = (row) => columns.map(([, kind, cell]) => h("td", { class: kind }, cell(row)));
  const body = rows.map((row) => h("tr", { class: isOwn(row) && "own" }, cells(row)));
  const element = h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body));
  return h("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": label }, element);
}

/** An address or a signature, linked to Solana's explorer on a public cluster. */
export function explorerLink(text, cluster, { kind = "address", whole = false } = {}) {
  const shown = h("code", { title: text }, whole ? text : shortKey(text));
  if (!PUBLIC_CLUSTERS.includes(cluster.name)) return shown;
  return link(`https://explorer.solana.com/${kind}/${text}?cluster=${cluster.name}`, shown);
}

/**
 * A card with a list of wallets, and a field for the viewer's address, which stays in this browser.
 * `show` takes two functions of that address: one gives its status, and the other the list.
 */
export function walletsCard(title) {
  const hints = { placeholder: "Paste your address", spellcheck: "false", autocomplete: "off" };
  const [input, status, list] = [h("input", hints), h("p", { class: "wallet-status" }), h("div")];
  const wallet = () => input.value.trim().match(/^[1-9A-HJ-NP-Za-km-z]{32,44}$/)?.[0] ?? null;
  input.value = new URLSearchParams(location.search).get("wallet") ?? localStorage.getItem("wallet") ?? "";
  function show(statusOf, listFor) {
    render(
      status,
      wallet() ? statusOf(wallet()) : input.value.trim() !== "" && "That is not a public address.",
    );
    render(list, listFor(wallet()));
    input.oninput = () => {
      // Anything but an address may be a secret key, pasted by mistake, and is not stored.
      localStorage.setItem("wallet", wallet() ?? "");
      show(statusOf, listFor);
    };
  }
  const top = heading(h("h2", {}, title), h("label", { class: "wallet" }, "Your wallet", input));
  return { element: card(title.toLowerCase(), top, status, list), show };
}
