// A run's clients, and the viewer's own standing among them.

import { h } from "./dom.js";
import { ago, count, figure, NONE, percent, plural, tokenAmount } from "./format.js";
import { badge, empty, key, quiet, table } from "./parts.js";

const STATES = { Healthy: "good", Dropped: "bad", Ejected: "bad", Withdrawn: "idle" };

export function pay(points, { token }) {
  return token ? `${tokenAmount(points, token.decimals)} tokens` : plural(points, "point");
}

function stateOf(client) {
  if (client.missed_steps.length) return badge(`Missed step ${count(client.missed_steps.at(-1))}`, "bad");
  if (client.state) return badge(client.state, STATES[client.state]);
  return client.joined_for_next_epoch ? badge("Next epoch", "wait") : badge("Away", "idle");
}

export function clientsTable({ detail }, history, cluster, wallet) {
  if (!detail.clients.length) return empty("Nobody has joined yet.");
  const said = new Map(history?.signers.map((signer) => [signer.wallet, signer]));
  const reported = (name, format) => (client) => {
    const value = said.get(client.wallet)?.[name] ?? null;
    return value === null ? NONE : format(value);
  };
  const columns = [
    ["Wallet", null, (client) => key(client.wallet, cluster)],
    ["State", null, stateOf],
    ["This round", null, witnessOf],
    ["Witnesses", "number wide", reported("witnesses", count)],
    ["Last one", "number wide", reported("time", (time) => quiet(ago(time, cluster.time)))],
    ["Its loss", "number wide", reported("loss", figure)],
    [
      "Busy",
      "number wide",
      reported("efficiency", (share) => (share >= 0 && share <= 1 ? percent(share) : NONE)),
    ],
    [
      detail.token ? "Earned" : "Points",
      "number",
      (client) => tokenAmount(client.earned, detail.token?.decimals ?? 0),
    ],
  ];
  const isOwn = (client) => client.wallet === wallet;
  const place = (client) =>
    [isOwn(client), client.state, client.joined_for_next_epoch, true].findIndex(Boolean);
  return table(
    "Clients",
    columns,
    detail.clients.toSorted((one, other) => place(one) - place(other)),
    isOwn,
  );
}

function witnessOf(client) {
  if (client.witness === "awaited") return h("span", { class: "awaited" }, "Awaited");
  return client.witness ? "Landed" : NONE;
}

export function standing({ detail }, history, wallet) {
  const client = detail.clients.find((each) => each.wallet === wallet);
  if (!client) return "This wallet has never joined this run.";
  const witnesses = history?.signers.find((signer) => signer.wallet === wallet)?.witnesses ?? 0;
  const landed =
    history !== null && ` ${count(witnesses)} of its witnesses ${witnesses === 1 ? "has" : "have"} landed.`;
  return [
    h("b", {}, placeOf(client)),
    ` It has earned ${pay(client.earned, detail)}.`,
    prospect(client, detail),
    landed,
  ];
}

function placeOf(client) {
  if (client.missed_steps.length)
    return `The witnesses lack this wallet's result of step ${count(client.missed_steps.at(-1))}.`;
  if (client.state === "Healthy") return "This wallet counts in this epoch.";
  if (client.state) return `This wallet was ${client.state.toLowerCase()} from this epoch.`;
  return client.joined_for_next_epoch
    ? "This wallet has joined for the next epoch."
    : "This wallet is not in an epoch now.";
}

function prospect(client, detail) {
  // A pause costs everyone the epoch's pay.
  if (client.state !== "Healthy" || detail.pending_pause) return null;
  const members = detail.clients.filter((each) => each.state === "Healthy").length;
  const share = BigInt(detail.points_per_epoch) / BigInt(members);
  return share > 0n && ` If it stays to the end, this epoch adds about ${pay(share, detail)}.`;
}
