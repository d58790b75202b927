// The table of a run's clients, and the status of the viewer's own wallet.

import { badge, empty, explorerLink, muted, table } from "./components.js";
import { h } from "./dom.js";
import { ago, count, NONE, percent, plural, precise, tokenAmount } from "./format.js";

const STATES = { Healthy: "good", Dropped: "bad", Ejected: "bad", Withdrawn: "idle" };

export function reward(points, { token }) {
  return token ? `${tokenAmount(points, token.decimals)} tokens` : plural(points, "point");
}

function stateOf(client) {
  if (client.missed_steps.length) return badge(`Missed step ${count(client.missed_steps.at(-1))}`, "bad");
  if (client.state) return badge(client.state, STATES[client.state]);
  return client.joined_for_next_epoch ? badge("Next epoch", "wait") : badge("Away", "idle");
}

export function clientsTable({ detail }, history, cluster, wallet) {
  if (!detail.clients.length) return empty("Nobody has joined yet.");
  const signers = new Map(history?.signers.map((signer) => [signer.wallet, signer]));
  const reported = (name, format) => (client) => {
    const value = signers.get(client.wallet)?.[name] ?? null;
    return value === null ? NONE : format(value);
  };
  const fraction = (value) => (value >= 0 && value <= 1 ? percent(value) : NONE);
  const earned = (client) => tokenAmount(client.earned, detail.token?.decimals ?? 0);
  const columns = [
    ["Wallet", null, (client) => explorerLink(client.wallet, cluster)],
    ["State", null, stateOf],
    ["This round", null, witnessOf],
    ["Witnesses", "number wide", reported("witnesses", count)],
    ["Last witness", "number wide", reported("time", (time) => muted(ago(time, cluster.time)))],
    ["Loss", "number wide", reported("loss", precise)],
    ["Busy", "number wide", reported("efficiency", fraction)],
    [detail.token ? "Earned" : "Points", "number", earned],
  ];
  const isOwn = (client) => client.wallet === wallet;
  const rank = (client) =>
    [isOwn(client), client.state, client.joined_for_next_epoch, true].findIndex(Boolean);
  const rows = detail.clients.toSorted((one, other) => rank(one) - rank(other));
  return table("Clients", columns, rows, isOwn);
}

function witnessOf(client) {
  if (client.witness === "awaited") return h("span", { class: "awaited" }, "Pending");
  return client.witness ? "Landed" : NONE;
}

export function walletStatus({ detail }, history, wallet) {
  const client = detail.clients.find((each) => each.wallet === wallet);
  if (!client) return "This wallet has never joined this run.";
  const witnesses = history?.signers.find((signer) => signer.wallet === wallet)?.witnesses ?? 0;
  const landed =
    history !== null && ` ${count(witnesses)} of its witnesses ${witnesses === 1 ? "has" : "have"} landed.`;
  const earned = ` It has earned ${reward(client.earned, detail)}.`;
  return [h("b", {}, membership(client)), earned, expectedReward(client, detail), landed];
}

function membership(client) {
  if (client.missed_steps.length)
    return `The witnesses did not receive this wallet's result for step ${count(client.missed_steps.at(-1))}.`;
  if (client.state === "Healthy") return "This wallet is a member of this epoch.";
  if (client.state) return `This wallet was ${client.state.toLowerCase()} from this epoch.`;
  return client.joined_for_next_epoch
    ? "This wallet has joined for the next epoch."
    : "This wallet is not in an epoch now.";
}

function expectedReward(client, detail) {
  // Nobody is rewarded for an epoch that ends in a pause.
  if (client.state !== "Healthy" || detail.pending_pause) return null;
  const members = detail.clients.filter((each) => each.state === "Healthy").length;
  const share = BigInt(detail.points_per_epoch) / BigInt(members);
  return share > 0n && ` If it stays to the end, this epoch adds about ${reward(share, detail)}.`;
}
