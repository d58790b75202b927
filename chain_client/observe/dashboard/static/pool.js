// One mining pool, and its depositors.

import { h, render } from "./dom.js";
import { amount, count, NONE, percent } from "./format.js";
import { poolBadge } from "./home.js";
import { bar, empty, facts, heading, key, table, theirs, tile, walletField } from "./parts.js";

const MOST_ROWS = 100;

export function poolPage(query) {
  const [top, standing, list] = [h("section"), h("p", { class: "standing" }), h("div")];
  const details = h("section", { class: "card" });
  let latest;
  const field = walletField(() => show(latest));

  function show(replies) {
    latest = replies;
    const { pool, cluster } = replies.pool;
    document.title = `Pool ${pool.index} · chain-client`;
    render(top, overview(pool));
    render(standing, field.problem() ?? (field.wallet() && position(pool, field.wallet())));
    render(list, depositors(pool, cluster, field.wallet()));
    const whole = (address) => key(address, cluster, { whole: true });
    render(
      details,
      heading("Details"),
      facts({
        Address: whole(pool.address),
        Authority: whole(pool.authority),
        "Deposit mint": whole(pool.mint),
        "Reward mint": pool.rewards && whole(pool.rewards.mint),
      }),
    );
  }

  const title = h("div", { class: "heading" }, h("h2", {}, "Depositors"), field.element);
  return {
    parts: [top, h("section", { class: "card" }, title, standing, list), details],
    routes: { pool: `/api/pool?${new URLSearchParams({ index: query.get("index") ?? "" })}` },
    show,
  };
}

function overview(pool) {
  const { rewards } = pool;
  return [
    h(
      "div",
      { class: "title" },
      h("h1", {}, `Pool ${pool.index}`),
      poolBadge(pool),
      h("p", {}, theirs(pool.metadata)),
    ),
    h(
      "div",
      { class: "card" },
      h("p", { class: "steps" }, h("b", {}, amount(pool.deposited)), ` deposited of ${amount(pool.cap)}`),
      bar(Number(pool.deposited), Number(pool.cap), "Deposits"),
    ),
    h(
      "dl",
      { class: "tiles" },
      tile("Room", amount(pool.room), "under the cap"),
      tile("In the vault", amount(pool.in_vault), `${amount(pool.extracted)} extracted`),
      tile(
        "Rewards",
        rewards ? amount(rewards.paid_in) : NONE,
        rewards ? "paid in" : "claiming is not enabled",
      ),
      tile(
        "Claimed",
        rewards ? amount(rewards.claimed) : NONE,
        rewards && `${amount(rewards.in_vault)} left`,
      ),
    ),
  ];
}

function position(pool, wallet) {
  const own = pool.depositors.find((depositor) => depositor.wallet === wallet);
  if (!own)
    return pool.status === "complete"
      ? "This wallet has no deposit here."
      : "No deposit of this wallet's has been found.";
  const rewards =
    pool.rewards && ` It has claimed ${amount(own.claimed)}, and can claim ${amount(own.claimable)}.`;
  return [`This wallet has deposited ${amount(own.deposited)}, a share of ${percent(own.share)}.`, rewards];
}

function depositors(pool, cluster, wallet) {
  const isOwn = (row) => row.wallet === wallet;
  const ranked = pool.depositors.map((depositor, place) => ({ ...depositor, rank: place + 1 }));
  const rows = ranked.filter((row) => row.rank <= MOST_ROWS || isOwn(row));
  const columns = [
    ["Rank", null, (row) => count(row.rank)],
    ["Wallet", null, (row) => key(row.wallet, cluster)],
    ["Deposited", "number", (row) => amount(row.deposited)],
    ["Share", "number", (row) => percent(row.share)],
    ["Claimed", "number wide", (row) => amount(row.claimed)],
    ["Can claim", "number wide", (row) => amount(row.claimable)],
  ];
  const missing = {
    complete: !rows.length && "Nobody has deposited yet.",
    loading: `Searching the pool's history for who deposited ${amount(pool.unranked)}…`,
    partial: `The RPC's history does not reach back to who deposited ${amount(pool.unranked)}.`,
  }[pool.status];
  return [
    rows.length > 0 && table("Depositors", columns, rows, isOwn),
    ranked.length > rows.length && empty(`And ${count(ranked.length - rows.length)} more.`),
    missing && empty(missing),
  ];
}
