// The page of one mining pool and its depositors.

import * as ui from "./components.js";
import { h, render } from "./dom.js";
import { amount, count, NONE, percent } from "./format.js";
import { poolBadge } from "./home.js";

const MAX_ROWS = 100;

export function poolPage(query) {
  const [top, wallets, bottom] = [h("section"), ui.walletsCard("Depositors"), h("div")];
  function show({ pool: { pool, cluster } }) {
    document.title = `Pool ${pool.index} · chain-client`;
    const title = ui.pageTitle(`Pool ${pool.index}`, poolBadge(pool), ui.untrusted(pool.metadata));
    render(top, title, overview(pool));
    const statusOf = (wallet) => position(pool, wallet);
    wallets.show(statusOf, (wallet) => depositors(pool, cluster, wallet));
    render(bottom, details(pool, cluster));
  }
  const routes = { pool: `/api/pool?${new URLSearchParams({ index: query.get("index") ?? "" })}` };
  return { parts: [top, wallets.element, bottom], routes, show };
}

function overview({ deposited, cap, room, in_vault, extracted, rewards }) {
  const total = h("p", { class: "steps" }, h("b", {}, amount(deposited)), ` deposited of ${amount(cap)}`);
  const paidIn = rewards ? [amount(rewards.paid_in), "paid in"] : [NONE, "claiming is not enabled"];
  const claimed = rewards ? [amount(rewards.claimed), `${amount(rewards.in_vault)} left`] : [NONE];
  const tiles = h("dl", { class: "tiles" }, [
    ui.tile("Capacity left", amount(room), "under the cap"),
    ui.tile("In the vault", amount(in_vault), `${amount(extracted)} extracted`),
    ui.tile("Rewards", ...paidIn),
    ui.tile("Claimed", ...claimed),
  ]);
  return [ui.card(null, total, ui.bar(Number(deposited), Number(cap), "Deposits")), tiles];
}

function details(pool, cluster) {
  const whole = (address) => ui.explorerLink(address, cluster, { whole: true });
  return ui.detailsCard({
    Address: whole(pool.address),
    Authority: whole(pool.authority),
    "Deposit mint": whole(pool.mint),
    "Reward mint": pool.rewards && whole(pool.rewards.mint),
  });
}

function position(pool, wallet) {
  const own = pool.depositors.find((depositor) => depositor.wallet === wallet);
  if (!own) return `This wallet has no ${pool.status === "complete" ? "" : "known "}deposit here.`;
  const rewards =
    pool.rewards && ` It has claimed ${amount(own.claimed)}, and can claim ${amount(own.claimable)}.`;
  return [`This wallet has deposited ${amount(own.deposited)}, a share of ${percent(own.share)}.`, rewards];
}

function depositors(pool, cluster, wallet) {
  const isOwn = (row) => row.wallet === wallet;
  const ranked = pool.depositors.map((depositor, index) => ({ ...depositor, rank: index + 1 }));
  const rows = ranked.filter((row) => row.rank <= MAX_ROWS || isOwn(row));
  const columns = [
    ["Rank", null, (row) => count(row.rank)],
    ["Wallet", null, (row) => ui.explorerLink(row.wallet, cluster)],
    ["Deposited", "number", (row) => amount(row.deposited)],
    ["Share", "number", (row) => percent(row.share)],
    ["Claimed", "number wide", (row) => amount(row.claimed)],
    ["Can claim", "number wide", (row) => amount(row.claimable)],
  ];
  const missing = {
    complete: !rows.length && "Nobody has deposited yet.",
    loading: `Searching the pool's history for the depositors of ${amount(pool.unranked)}…`,
    partial: `The RPC's history is too short to find the depositors of ${amount(pool.unranked)}.`,
  }[pool.status];
  return [
    rows.length > 0 && ui.table("Depositors", columns, rows, isOwn),
    ranked.length > rows.length && ui.empty(`And ${count(ranked.length - rows.length)} more.`),
    missing && ui.empty(missing),
  ];
}
