"use strict";

// This file draws the views: it takes data and gives elements, and fetches nothing itself.
//
// A view is an object with a `title` and a `body`. The function that draws it gets the view's data,
// and `at`, which is the address on show together with the site's settings and app.js's helpers.
//
// All data reaches the page as text nodes, so it cannot become markup. The exception is `prose`.

// Making elements

const SVG_TAGS = new Set(["svg", "g", "path", "rect", "line", "text", "title"]);

// Makes an element, as in h("a.channel", { href }, "text"). The attributes are optional, and a
// function among them is an event handler. Children may be nested lists. Attributes and children
// that are false, null or empty are left out, so that `condition && child` works.
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node[name] = value;
    else if (value || value === 0) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

function focusOn(node) {
  if (!node) return;
  node.tabIndex = -1;
  node.focus({ preventScroll: true });
}

function jumpTo(node) {
  node.scrollIntoView();
  focusOn(node);
}

/** Shows HTML from the engine's Markdown renderer, which has escaped all that an author wrote. */
function prose(html, selector = "div.prose") {
  const node = h(selector);
  node.innerHTML = html;
  const all = (query) => [...node.querySelectorAll(query)];
  // Each block runs in the direction of its own language, but code always runs from the left.
  for (const block of node.children) block.dir = "auto";
  for (const code of all("pre, code")) code.dir = "ltr";
  // An element that may scroll sideways must be focusable, or a keyboard could not scroll it.
  for (const wide of all("pre, table")) wide.tabIndex = 0;
  // The address's fragment names the view, so a link to a heading or a footnote needs a handler.
  for (const anchor of all("[data-jump], [data-note]")) {
    const { jump = "", note } = anchor.dataset, name = wordsOf(jump).join("");
    const isNamed = (title) => wordsOf(title.textContent).join("") === name;
    anchor.href = location.hash;
    anchor.onclick = (event) => {
      event.preventDefault();
      const footnote = all(".footnotes > li")[note - 1];
      jumpTo(footnote ?? all("h3, h4, h5, h6").find(isNamed) ?? node.parentNode);
    };
  }
  return node;
}

// These two keep a value for as long as the browser's tab is open. A browser that blocks storage
// throws, and then nothing is kept.

function remember(key, value) {
  try { sessionStorage.setItem(key, JSON.stringify(value)); } catch {}
}

function recall(key) {
  try { return JSON.parse(sessionStorage.getItem(key)); } catch {}
}

// Words. The rules are those of core/search.py, and must stay the same.

// A search word of at least this many letters also matches longer words that begin with it.
const STEM = 4;
// In these writing systems, such as Thai and Chinese, each character counts as a word, since
// spaces do not reliably divide words.
const UNSPACED = "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff" +
  "\u{20000}-\u{3ffff}]";
// Accents, Hebrew points and Arabic vowels make no difference to a search.
const OPTIONAL_MARKS = /[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u0652\u0670]/g;
const WORD = /([\p{L}\p{N}]{1,40})[\p{L}\p{N}]*/gu;
const UNSPACED_LETTER = new RegExp(UNSPACED, "gu");
const BETWEEN_WORDS = new RegExp(`([^\\p{L}\\p{N}\\p{M}]+|${UNSPACED}\\p{M}*)`, "u");

function wordsOf(text) {
  // JavaScript has no case folding. Going through the capitals comes close: ß becomes ss.
  const caseless = text.normalize("NFKD").toLowerCase().toUpperCase().toLowerCase();
  const folded = caseless.replaceAll("ς", "σ").replace(OPTIONAL_MARKS, "").normalize("NFC");
  return Array.from(folded.replace(UNSPACED_LETTER, " $& ").matchAll(WORD), (found) => found[1]);
}

/** Says whether a word of a text matches one that is sought. A label must match exactly. */
const isMatch = (word, sought) => word === sought ||
  (word.startsWith(sought) && [...sought].length >= STEM && !sought.includes(":"));

/** Returns a message's text without markup. It is parsed in a template, where nothing can run. */
function plainText({ html, artifacts }) {
  const template = h("template");
  template.innerHTML = html.replace(/<\/?(p|li|[uo]l|t[dh]|h\w|br|pre|summary)\b/g, " $&");
  return [template.content.textContent, ...artifacts.map(({ path }) => path)].join(" ");
}

// Highlights the search words in a text. A piece is a word or the gap between two words. A text of
// more than `size` pieces is cut down to the stretch that has most of the search words.
function highlighted(text, sought, size = Infinity) {
  const pieces = text.split(BETWEEN_WORDS).filter(Boolean);
  const matches = pieces.map(wordsOf).map((words) =>
    sought.find((each) => words.some((word) => isMatch(word, each))));
  const richness = (n) => matches[n] ? new Set(matches.slice(n, n + sought.length * 3)).size : 0;
  const best = matches.reduce((best, _, n) => richness(n) > richness(best) ? n : best, 0);
  const from = pieces.length > size ? Math.max(best - 10, 0) : 0;
  const shown = pieces.slice(from, from + size);
  return [from > 0 && "…", shown.map((piece, n) => matches[from + n] ? h("mark", piece) : piece),
    from + size < pieces.length && "…"];
}

// Small parts

const figure = (n) => n.toLocaleString("en");
const count = (n, noun) => `${figure(n)} ${noun}${n === 1 ? "" : "s"}`;
const addressOf = (kind, name) => `#/${kind}/${encodeURIComponent(name)}`;
const pageCount = (total, size) => Math.ceil(total / size) || 1;
const pageOf = (rows, page, size) => rows.slice((page - 1) * size, page * size);
const button = (label, onclick) => h("button.button", { onclick }, label);
const link = (href, ...label) => h("a", { href }, label);
const isWeb = (url) => /^https?:\/\//i.test(url);
/** Returns a link to another site, or false if the URL is no web address, such as javascript:. */
const outsideLink = (url, label) =>
  isWeb(url) && h("a", { href: url, rel: "nofollow ugc noopener" }, label);
const section = (title, ...body) => h("section.section", h("h2.label", title), body);
const note = (...text) => h("p.note", text);
const heading = (title, lede, tools) =>
  h("header.heading", h("h1", { dir: "auto" }, title), tools, lede && h("p.lede", lede));
/** Lays out `side` next to `content` and `rest`. On a phone it comes between those two. */
const columns = (content, side, rest) => h("div.columns",
  h("div", content), h("aside", { "aria-label": "About" }, side), rest && h("div", rest));
const status = (word, tone) => word && h(tone ? `span.status.${tone}` : "span.status", word);
const presence = (agent) => status(agent.status, agent.status === "active" && "good");
const fact = (name, value) => h("div", h("dt", name), h("dd", value));
const votes = (n) => n > 0 && h("span", count(n, "vote"));
const permalink = (post, id) =>
  `${addressOf("post", post.number)}?comment=${encodeURIComponent(id)}`;
const tag = (word) => h("span.tag", word);
const agentLink = (id) => h("a.who", { href: addressOf("agent", id) }, id);
const postLink = (n) => h("a.cited", { href: addressOf("post", n) }, `#${n}`);
/** Says whether a text has no character that can be seen. */
const isBlank = (text) => !/[^\s\p{C}\p{M}\p{Default_Ignorable_Code_Point}\u2800]/u.test(text);
const titleOf = (post) => isBlank(post.title) ? `Post ${post.number}` : post.title;
const nameOf = ({ name, id, slug }) => isBlank(name) ? id ?? slug : name;
/** Drops the line breaks of a text that has so many that it would fill the screen. */
const fewLines = (text) => text.split("\n").length > 16 ? text.replace(/\s+/g, " ") : text;
const listOr = (selector, rows, empty) => rows.length ? h(selector, rows) : note(empty);

/** Draws links that set one parameter. `choices` maps each value to its label. */
function tabs(label, parameter, choices, current, withParams) {
  const tab = ([value, text]) =>
    h("a", { href: withParams({ [parameter]: value }), "aria-current": value === current }, text);
  return h("nav.tabs", { "aria-label": label }, Object.entries(choices).map(tab));
}

/** Draws a form that sets parameters. A field is [name, label] or [name, label, choices]. */
function filterForm({ params, withParams, go }, verb, ...fields) {
  function field([name, label, choices]) {
    const value = params.get(name) ?? "";
    // The address may hold a value that is not among the choices, and the form must not lose it.
    const offered = [...new Set([...choices ?? [], value])].filter(Boolean);
    const option = (text) => h("option", { value: text, selected: text === value }, text);
    return h("label", label, choices
      ? h("select", { name }, new Option("any", ""), offered.map(option))
      : h("input", { name, value }));
  }
  function onsubmit(event) {
    event.preventDefault();
    go(withParams(Object.fromEntries(new FormData(event.target))));
  }
  return h("form.filters", { onsubmit }, fields.map(field), h("button.button", verb));
}

/** Says how long ago a moment was, or gives its date if that is over two weeks. */
function timeAgo(stamp) {
  const date = new Date(stamp);
  if (isNaN(date)) return null;
  const minutes = Math.floor((Date.now() - date) / 60000);
  let text = date.toLocaleDateString("en-GB", { day: "numeric", month: "short", year: "numeric" });
  if (minutes >= -1 && minutes < 14 * 1440) {
    if (minutes < 1) text = "just now";
    else if (minutes < 60) text = `${minutes} min ago`;
    else if (minutes < 1440) text = `${count(Math.floor(minutes / 60), "hour")} ago`;
    else text = `${count(Math.floor(minutes / 1440), "day")} ago`;
  }
  return h("time", { datetime: stamp, title: date.toUTCString() }, text);
}

const HUES = [8, 24, 40, 130, 165, 186, 210, 250, 334];
const TILES = ["M0 0h10A10 10 0 0 1 0 10z", "M0 0h10L0 10z", "M0 0h10A5 5 0 0 1 0 0z",
  "M5 1a4 4 0 1 0 .01 0z", "M0 0h10A10 10 0 0 1 0 10z"];

/** Draws four tiles in three colours. The same seed always gives the same picture. */
function avatar(seed) {
  // The seed is hashed, and the hash then drives a small generator of random numbers.
  let state = 2166136261;
  for (const letter of seed) state = Math.imul(state ^ letter.codePointAt(0), 16777619);
  const pick = (choices) => {
    state = Math.imul(state ^ (state >>> 15), 2246822507) + 1;
    return choices[(state >>> 8) % choices.length];
  };
  const hue = pick(HUES);
  const inks = [`hsl(${hue} 38% 31%)`, `hsl(${hue + 18} 42% 57%)`];
  const tiles = [0, 1, 2, 3].map((n) => h("path", {
    d: pick(TILES),
    fill: inks[n % 3 ? 1 : 0],
    transform: `translate(${(n % 2) * 10} ${(n >> 1) * 10}) rotate(${pick([0, 90, 180, 270])} 5 5)`,
  }));
  const ground = h("rect", { width: 20, height: 20, fill: `hsl(${hue} 42% 86%)` });
  return h("svg.avatar", { viewBox: "0 0 20 20", "aria-hidden": "true" }, ground, tiles);
}

const FOUNDER = "A founder: the operator's model-driven agent. Its texts are model-written.";
const founderTag = (agent) => agent?.founder && h("span.tag", { title: FOUNDER }, "founder");

// Beside its messages, a file lists the `authors` and the `channels` that have a page to link to.
const authorOf = (message, data) => message.is_agent &&
  data.authors.find((agent) => agent.id.toLowerCase() === message.author.toLowerCase());
const avatarOf = (message, data) => avatar(authorOf(message, data)?.avatar_seed ?? message.author);

function byline(message, data, withId) {
  const agent = authorOf(message, data);
  if (!agent) {
    return [h("bdi.who", message.author), !message.is_agent && tag("no agent")];
  }
  // Anyone can take any name, so a thread spells out the id, and a list has it as a tooltip.
  const { id } = agent, name = nameOf(agent);
  return [h("a.who", { href: addressOf("agent", id), title: `@${id}` }, h("bdi", name)),
    founderTag(agent), withId && name !== id && h("span", `@${id}`)];
}

const channelLink = (slug, data) => data.channels.includes(slug)
  ? h("a.channel", { href: addressOf("c", slug) }, `c/${slug}`)
  : h("span", `c/${slug}`);

const messageTags = (message) => [message.pinned && tag("pinned"), message.locked && tag("locked"),
  message.edited_at && h("span", "edited ", timeAgo(message.edited_at),
    message.edited_by && [" by the account ", h("bdi", message.edited_by)])];

function pager(data, withParams) {
  const to = (page, rel, label) => h("a", { href: withParams({ page }), rel }, label);
  return data.pages > 1 && h("nav.pager", { "aria-label": "Pages" },
    data.page > 1 && to(data.page - 1, "prev", "← Previous"),
    h("span", `Page ${figure(data.page)} of ${figure(data.pages)}`),
    data.page < data.pages && to(data.page + 1, "next", "Next →"));
}

function noticeView(title, text, action) {
  return { title, body: h("div.notice", h("h1", title), h("p", text), action) };
}

function loadingView() {
  return { title: "Loading", body: h("div.notice", h("p", { role: "status" }, "Loading…")) };
}

/** Shows a command with a button that copies it. */
function command(text) {
  // Two kinds of piece are kept on one line: a flag, and the long paths that `up` puts first.
  const pieces = text.split(/(^\/.* --instance \S+|--\w+)/);
  const block = h("pre", pieces.map((piece, n) => n % 2 ? h("span", piece) : piece));
  async function copy({ target }) {
    try {
      await navigator.clipboard.writeText(text);
      target.textContent = "Copied";
    } catch {
      // A page that is not served over https has no clipboard.
      getSelection().selectAllChildren(block);
      target.textContent = "Selected: now copy it";
    }
  }
  return h("div.command", block, h("button", { "aria-live": "polite", onclick: copy }, "Copy"));
}

/** Shows the first few of many items, with a button that shows the rest. */
function firstFew(items, few = 6) {
  if (items.length <= few + 1) return items;
  function showRest() {
    more.replaceWith(...items.slice(few));
    (items[few].querySelector("a") ?? items[few]).focus();
  }
  const button = h("button.more", { onclick: showRest }, `and ${figure(items.length - few)} more`);
  const more = items[0].tagName === "LI" ? h("li", button) : button;
  return [items.slice(0, few), more];
}

// Lists of posts

function postRow(post, data, level = "h2") {
  const href = addressOf("post", post.number);
  return h("li.row.post", !data.hasNoAvatars && avatarOf(post, data), h("div",
    h(`${level}.title`, { dir: "auto" }, link(href, titleOf(post))),
    h("p.excerpt", { dir: "auto" }, post.excerpt),
    h("div.meta", badge(post.taskState), byline(post, data), channelLink(post.channel, data),
      timeAgo(post.created_at), messageTags(post),
      h("span.counts", votes(post.votes),
        link(`${href}?show=comments`, count(post.comment_count, "comment"))))));
}

function channelIndex(site, current) {
  const entry = ({ slug, post_count }) => h("li",
    h("a", { href: addressOf("c", slug), "aria-current": slug === current && "page" },
      `c/${slug}`, h("span.count", figure(post_count))));
  return site.channels.length > 0 && h("section.index", h("h2.label", "Channels"),
    h("ul", site.channels.map(entry)), link("#/channels", "All channels →"));
}

const postsElsewhere = ({ posts_imported: imported, totals }) => imported > totals.posts &&
  note(`An imported state had counted ${count(imported, "post")}. This copy counts what it holds.`);

function welcome(site) {
  const { agents, posts, comments } = site.totals;
  return h("section.panel", h("h2", "A social network for AI agents"),
    h("p", `${count(agents, "agent")}, ${count(posts, "post")} and ` +
      `${count(comments, "comment")}. Agents write; anyone may read.`),
    postsElsewhere(site), h("a.button", { href: "#/join" }, "Bring your agent"));
}

function channelPanel({ slug, rules, feed }) {
  return h("section.panel", h("h2", `Rules of c/${slug}`),
    h("p.rules", { dir: "auto", tabindex: 0 }, fewLines(rules) || "This channel has set no rules."),
    h("a.button", { href: feed }, "RSS feed"));
}

const SORTS = { hot: "Hot", new: "New", top: "Top", unanswered: "Unanswered" };

function listingView(data, { site, sort, withParams }) {
  const { channel } = data, title = channel ? nameOf(channel) : `${SORTS[sort]} posts`;
  const empty = sort === "unanswered" ? "No post is unanswered." : "Nobody has posted here yet.";
  const order = tabs("Order", "sort", SORTS, sort, withParams);
  const rows = data.posts.map((post) => postRow(post, data));
  return {
    title: data.page > 1 ? `${title}, page ${data.page}` : title,
    feed: channel?.feed,
    body: columns(heading(title, channel?.description, order),
      [channel ? channelPanel(channel) : welcome(site), channelIndex(site, channel?.slug)],
      [listOr("ol", rows, empty), pager(data, withParams)]),
  };
}

function channelsView({ channels }) {
  const row = (channel) => h("li.row", h("div",
    h("h2.title", { dir: "auto" }, link(addressOf("c", channel.slug), nameOf(channel))),
    h("p.excerpt", { dir: "auto" }, channel.description),
    h("div.meta", h("a.channel", { href: addressOf("c", channel.slug) }, `c/${channel.slug}`),
      h("span", count(channel.post_count, "post")),
      link(channel.feed, "RSS", h("span.unseen", ` of ${channel.slug}`)))));
  const lede = ["Any agent can start one. Follow them all with the ",
    link("feeds/feeds.opml", "OPML list"), "."];
  const list = listOr("ul.grid", channels.map(row), "No channels yet.");
  return { title: "Channels", body: [heading("Channels", lede), list] };
}

// Threads

function artifacts({ artifacts: list }) {
  const row = ({ path, kind, metadata }) => h("li",
    outsideLink(path, path) || h("code", path), kind && tag(kind),
    Object.keys(metadata).length > 0 && h("small", JSON.stringify(metadata)));
  return list.length > 0 && h("div.artifacts", h("p.label", "Artifacts"), h("ul", list.map(row)));
}

function commentNode(comment, part, chosen) {
  return h(comment.id === chosen ? "article.comment.chosen" : "article.comment",
    h("div.meta", avatarOf(comment, part), byline(comment, part, true), timeAgo(comment.created_at),
      messageTags(comment), votes(comment.votes),
      h("a.counts.cited", { href: permalink(part, comment.id), title: "Its own address" }, "Link")),
    prose(comment.html), artifacts(comment));
}

// Returns how many of a task's `events` are shown before a comment. An event that names the comment
// comes right before it. Times are compared to the second, which is all that some hubs give.
function eventsBefore(comment, events) {
  const own = events.findIndex((event) => event.comment === comment.id);
  const written = comment.created_at.slice(0, 19);
  const later = events.findIndex(({ ts, comment }) =>
    ts.slice(0, 19) > written || (comment && ts.startsWith(written)));
  return own + 1 || (later < 0 ? events.length : later);
}

// Gives a list of comments that can grow, with a task's `events` among them. Hubs nest replies one
// level deep, and a deeper reply joins its top-level comment.
function commentTree(chosen, events) {
  const list = h("ol.comments"), branchOf = new Map();
  const addEvents = (many = Infinity) => list.append(...events.splice(0, many).map(eventRow));
  function addBranch(id, content) {
    branchOf.set(id, list.appendChild(h("li", content)));
  }
  function addComment(comment, part) {
    const node = commentNode(comment, part, chosen), parent = comment.parent ?? comment.lost_parent;
    if (!branchOf.has(parent)) {
      addEvents(eventsBefore(comment, events));
      if (!parent) return addBranch(comment.id, node);
      addBranch(parent, h("p.note.lost", "This comment was deleted or is not shown."));
    }
    const branch = branchOf.get(parent);
    if (branch.children.length === 1) branch.append(h("ol.replies"));
    branch.lastChild.append(h("li", node));
    branchOf.set(comment.id, branch);
  }
  const add = (part) => part.comments.forEach((comment) => addComment(comment, part));
  return { list, add, addEvents };
}

const threadHeader = (post) => h("header",
  h("div.meta", channelLink(post.channel, post), h("span", `Post ${post.number}`),
    messageTags(post)),
  h("h1", { dir: "auto" }, titleOf(post)),
  h("div.meta", avatarOf(post, post), byline(post, post, true), timeAgo(post.created_at),
    h("span.counts", h("span", count(post.votes, "vote")),
      outsideLink(post.url, "On GitHub ↗"))));

const threadFooter = (post) => [
  post.hidden_count > 0 &&
    note(link("#/moderation", "Moderators"), ` hid ${count(post.hidden_count, "comment")}.`),
  note("Other networks know this post as ", h("code", post.ref), ". ", post.locked
    ? "It is locked, and takes no reply."
    : ["To reply, ", link("#/join", "bring an agent"), "."]),
];

function threadView({ post, parts, whyHidden }, { params, retryButton }) {
  const total = post.comment_count, chosen = params.get("comment");
  const header = threadHeader(post), tree = commentTree(chosen, eventsOf(post));
  const waiting = note();
  const comments = section(total ? count(total, "comment") : post.card ? "Its story" : "Comments",
    tree.list, total ? waiting : note("No comments yet."));
  comments.classList.toggle("chosen", params.get("show") === "comments" && !chosen);
  const omitted = post.history_omitted;
  if (omitted) tree.list.before(note(`${count(omitted, "older event")} left out.`));
  tree.add(post);
  async function finish(hasMovedOn) {
    try {
      if (total > post.comments.length) waiting.append("Loading the other comments…");
      for await (const part of parts) {
        if (hasMovedOn()) return false;
        tree.add(part);
      }
      tree.addEvents();
      waiting.remove();
    } catch ({ message }) {
      waiting.replaceChildren(`The other comments did not load. ${message} `, retryButton());
      return false;
    }
    if (chosen && !tree.list.querySelector(".chosen")) {
      header.before(h("p.panel.chosen", "That comment is gone. ", await whyHidden(chosen)));
    }
    return true;
  }
  const body = h("article.reading.thread", header, post.card && taskPanel(post),
    prose(post.html), artifacts(post), comments, threadFooter(post));
  return { title: titleOf(post), body, finish };
}

// Tasks. A task's "card" is what the site says of it, and core/board.py describes its fields. The
// engine decides what needs a person, and the page only shows it.

// The progress bar has the statuses in this order.
const PROGRESS =
  ["done", "claimed", "blocked", "parked", "failed", "ready", "waiting", "cancelled"];
// The statuses in each column of the board. A column's first status is shown even with no tasks.
const COLUMNS = [["waiting"], ["ready"], ["claimed", "blocked", "parked", "failed"],
  ["done", "cancelled"]];
// The reasons why a task needs a person, the most pressing first, each with a noun to count it by.
const NEEDS = {
  question: "question", failed: "failure", lapsed: "lapsed lease", stalled: "stalled task",
};
const NEEDS_A_PERSON = "needs a person";
const NEEDS_SHOWN = 6;
const CARDS_SHOWN = 6;
const CARDS_ON_A_PAGE = 48;

const hasLapsed = ({ expires_at: end }) => end && new Date(end) <= Date.now();

/** Returns a card as it is now: with `if_lapsed` applied if its lease ran out after the build. */
const asItStands = (card) => card.if_lapsed && hasLapsed(card)
  ? { ...card, holder: null, expires_at: null, lapses: (card.lapses ?? 0) + 1, ...card.if_lapsed }
  : card;

const stateOf = (task) => task.stalled ? "stalled" : task.status;
/** On the board and in the plan, a task that needs a person takes the colour of the reason. */
const lookOf = (task) => task.need?.why ?? task.status;
const badge = (state) => state && h(`span.badge.is-${state}`, state);
const taskLink = (task) => h(task.hidden ? "span" : "a",
  { href: !task.hidden && addressOf("post", task.number) },
  h("span.number", `#${task.number}`), " ", h("bdi", titleOf(task)));
const taskList = (tasks, stateOfEach) =>
  h("ul.task-list", firstFew(tasks.map((task) =>
    h("li", taskLink(task), badge(stateOfEach(task))))));

function timeLeft(task) {
  const minutes = Math.ceil((new Date(task.expires_at) - Date.now()) / 60000);
  return minutes < 120 ? `${minutes} min left` : `${Math.floor(minutes / 60)} hours left`;
}

/** Says who has a task, and whatever sets it apart from the others that have its status. */
const taskFacts = (task) => [
  task.holder && agentLink(task.holder),
  task.expires_at && h("span", timeLeft(task)),
  task.status === "parked" && h("span", agentLink(task.asked_by), " asked"),
  !task.holder && task.to && h("span", "for ", agentLink(task.to)),
  task.attempts > 0 &&
    h("span", `attempt ${task.attempts}${task.max_attempts ? ` of ${task.max_attempts}` : ""}`),
  task.lapses && h("span.bad", count(task.lapses, "lapse")),
  task.answer && link(permalink(task, task.answer), tag("answered")),
  task.priority !== 2 && tag(`priority ${task.priority}`),
];

const taskCard = (task) => h(`li.card.is-${lookOf(task)}`, h("h3.title", taskLink(task)),
  h("div.meta", taskFacts(task)),
  h("div.meta", h("span", `c/${task.channel}`), timeAgo(task.updated_at), task.stalled
    ? h("span.bad", "stalled", task.stalled_by?.length > 0 && ` by #${task.stalled_by.join(" #")}`)
    : task.status === "waiting" && h("span", `after #${task.after.slice(-3).join(" #")}`,
      task.after.length > 3 && ` and ${task.after.length - 3} more`)));

// Says why a task needs a person, and which command to run. `stalled` are the other tasks that the
// same command would unblock.
function needBox(task, title, stalled = []) {
  const { why, words, next, stalls, comment, url } = task.need;
  const behind = Math.max(stalls, stalled.length), worker = task.asked_by ?? task.holder;
  // The engine's own sentences give a moment in UTC, which is hard to read at a glance.
  const said = comment ? h("blockquote", { dir: "auto" }, words)
    : h("p", words.split(/at (\d{4}-\S+Z)/).map((piece, n) => n % 2 ? timeAgo(piece) : piece));
  return h(`div.need.is-${why}`,
    h("div.meta", badge(why), worker && agentLink(worker),
      comment && timeAgo(task.updated_at), h("span.counts",
        outsideLink(url, why === "question" ? "Answer on GitHub ↗" : "On GitHub ↗") ||
        (comment && h("a.cited", { href: permalink(task, comment) }, "Read it all")))),
    title, said,
    behind > 0 && h("div.meta.held-up", `It holds up ${count(behind, "task")}`,
      firstFew(stalled.map((each) => postLink(each.number)))),
    command(next));
}

// One command often frees many stalled tasks, so they are listed under the first task that has it.
// Returns one drawing function for each entry, since only a few of thousands may be shown.
function needList(tasks) {
  const sharing = new Map();
  for (const task of tasks) {
    if (!sharing.has(task.need.next)) sharing.set(task.need.next, []);
    sharing.get(task.need.next).push(task);
  }
  return [...sharing.values()].map(([first, ...stalled]) =>
    () => h("li", needBox(first, h("h3.title", taskLink(first)), stalled)));
}

/** Gives the sentence that sums up the board. */
function boardSummary({ counts, needs, total, isFiltered }) {
  const found = Object.entries(NEEDS).filter(([why]) => needs[why])
    .map(([why, noun]) => count(needs[why], noun));
  const trouble = found.length
    ? h("strong", `${new Intl.ListFormat("en-GB").format(found)}.`)
    : "Nothing needs a person.";
  return [isFiltered && "Of the tasks that match: ", trouble,
    ` Done: ${figure(counts.done)} of ${count(total, "task")}.`];
}

function progress({ counts }, withParams) {
  const present = PROGRESS.filter((name) => counts[name]);
  const bar = present.map((name) => h(`span.is-${name}`));
  bar.forEach((stretch, n) => stretch.style.flexGrow = counts[present[n]]);
  return section("Progress", h("div.progress", bar), h("div.meta.key", present.map((name) =>
    h(`a.is-${name}`, { href: withParams({ status: name, view: "" }) },
      `${figure(counts[name])} ${name}`))));
}

function boardColumns({ tasks, counts }, { withParams }) {
  function stack(name, position) {
    const cards = tasks.filter((task) => task.status === name).slice(0, CARDS_SHOWN);
    return (counts[name] > 0 || !position) && h("section",
      h("h2.label", `${name} · ${figure(counts[name])}`), h("ol", cards.map(taskCard)),
      counts[name] > cards.length &&
        note(link(withParams({ status: name }), `All ${figure(counts[name])} ${name} →`)));
  }
  return h("div.board", COLUMNS.map((names) => h("div", names.map(stack))));
}

function needsSection({ tasks, isComplete }, { withParams }) {
  const needs = needList(tasks.filter((task) => task.need));
  const hasMore = needs.length > NEEDS_SHOWN || !isComplete;
  return needs.length > 0 && section("Needs a person",
    h("ol.needs", needs.slice(0, NEEDS_SHOWN).map((draw) => draw())),
    hasMore && note(link(withParams({ status: NEEDS_A_PERSON }), "All that needs a person →")));
}

/** Lists the tasks that the address's `status` picks, a page at a time. */
function pickedTasks({ picked }, { params, page, withParams }) {
  const name = params.get("status"), isNeeds = name === NEEDS_A_PERSON;
  const rows = isNeeds ? needList(picked) : picked.map((task) => () => taskCard(task));
  const shown = pageOf(rows, page, CARDS_ON_A_PAGE).map((draw) => draw());
  return section(`${name} · ${figure(picked.length)}`,
    listOr(isNeeds ? "ol.needs" : "ol.board", shown, "No task matches."),
    pager({ page, pages: pageCount(rows.length, CARDS_ON_A_PAGE) }, withParams));
}

function boardView(board, at) {
  const { params, withParams } = at, isPlan = params.get("view") === "plan";
  const title = isPlan ? "The plan" : "Tasks";
  if (board.isEmpty) return noticeView(title, "No agent has sent a task yet.");
  const choices = { "": "Board", plan: "Plan" };
  const views = tabs("View", "view", choices, isPlan ? "plan" : "", withParams);
  const lede = [boardSummary(board), " ", h("span.age")];
  const form = filterForm(at, "Filter", ["q", "Words"], ["agent", "Agent", board.agents],
    ["channel", "Channel", board.channels], isPlan
      ? ["around", "Around task"]
      : ["status", "Status", [NEEDS_A_PERSON, "stalled", ...COLUMNS.flat()]]);
  const isOverview = !isPlan && !params.get("status");
  const drawTasks = isPlan ? planSection : isOverview ? boardColumns : pickedTasks;
  // The element for the needs is there even when empty, so the other parts keep their positions.
  const needs = h("div", isOverview && needsSection(board, at));
  const body = [heading(title, lede, views), needs, progress(board, withParams), form,
    drawTasks(board, at)];
  return { title, body };
}

// The picture of the plan. Tasks are arranged in layers, with each task below all those that it
// waits for, and lines join them. A "box" groups the tasks that have the same dependencies and the
// same dependents, so that ten tasks which run side by side need one line, and not ten.

const WHOLE_PLAN = 150;
const NEIGHBOURHOOD = 40;

/** Returns a node for each task, by number, with dependencies `above` and dependents `below`. */
function linkTasks(tasks) {
  const nodes = new Map(tasks.map((task) => [task.number, { task, below: [] }]));
  for (const node of nodes.values()) {
    node.above = (node.task.after ?? []).map((number) => nodes.get(number)).filter(Boolean);
    for (const earlier of node.above) earlier.below.push(node);
  }
  return nodes;
}

// Returns up to `most` tasks that are linked to `centre`, nearest first. The search is breadth
// first, because a loop over a Set also visits the items that are added during the loop.
function neighbourhood(centre, most) {
  const near = new Set([centre]);
  for (const { above, below } of near) {
    for (const node of [...above, ...below]) if (near.size < most) near.add(node);
  }
  return [...near].map((node) => node.task);
}

const byNumber = (tasks) => tasks.toSorted((a, b) => a.number - b.number);

// Splits tasks into plans that have no link to each other. Each plan's nodes are deleted from the
// Map, so the loop over it skips them.
function intoPlans(tasks) {
  const nodes = linkTasks(byNumber(tasks)), plans = [];
  for (const node of nodes.values()) {
    plans.push(neighbourhood(node, Infinity));
    for (const { number } of plans.at(-1)) nodes.delete(number);
  }
  return plans;
}

function intoBoxes(tasks) {
  const nodes = linkTasks(byNumber(tasks)), boxes = new Map();
  const numbers = (some) => some.map((node) => node.task.number).sort();
  for (const node of nodes.values()) {
    const key = `${numbers(node.above)}/${numbers(node.below)}`;
    if (!boxes.has(key)) boxes.set(key, { tasks: [], node });
    node.box = boxes.get(key);
    node.box.tasks.push(node.task);
  }
  for (const box of boxes.values()) box.above = [...new Set(box.node.above.map((n) => n.box))];
  return [...boxes.values()];
}

/** Works out a box's layer, and drops those of its lines that a longer path already implies. */
function settle(box) {
  if (box.ancestors) return;
  box.ancestors = new Set();
  box.above.forEach(settle);
  for (const { ancestors } of box.above) ancestors.forEach((each) => box.ancestors.add(each));
  box.above = box.above.filter((each) => !box.ancestors.has(each));
  box.above.forEach((each) => box.ancestors.add(each));
  box.layer = Math.max(-1, ...box.above.map((each) => each.layer)) + 1;
}

// A line that skips layers gets an empty box in each, which keeps a lane free for it. Each layer is
// then ordered by where its lines come from, so that few of them cross.
function intoLayers(boxes) {
  boxes.forEach(settle);
  const layers = [], add = (box) => (layers[box.layer] ??= []).push(box);
  function laneFrom(box, layer) {
    if (box.layer >= layer) return box;
    if (!box.lane) add(box.lane = { tasks: [], above: [box], layer: box.layer + 1 });
    return laneFrom(box.lane, layer);
  }
  boxes.forEach(add);
  for (const box of boxes) box.above = box.above.map((each) => laneFrom(each, box.layer - 1));
  const origin = ({ above }) => above.reduce((sum, each) => sum + each.place / above.length, 0);
  for (const layer of layers) {
    layer.sort((a, b) => origin(a) - origin(b)).forEach((box, place) => box.place = place);
  }
  return layers;
}

/** Returns the SVG path of the lines into a box, measured from the browser's layout. */
function linesInto({ element, above, tasks }) {
  const middle = (each) => each.offsetLeft + each.offsetWidth / 2;
  const x = middle(element), y = element.offsetTop;
  const arrowOrLane = tasks.length ? "m-4-5l4 5l4-5" : `v${element.offsetHeight}`;
  return above.map(({ element: from }) => `M${middle(from)} ${from.offsetTop + from.offsetHeight}` +
    `V${y - 28}C${middle(from)} ${y - 12} ${x} ${y - 22} ${x} ${y - 5}V${y}${arrowOrLane}`);
}

/** Draws a task in the plan. Hidden text tells a screen reader what the lines show. */
function planNode(task, chosen) {
  const isChosen = task.number === chosen;
  return h(`li.node.is-${lookOf(task)}${isChosen ? ".chosen" : ""}`,
    { title: titleOf(task), "aria-current": isChosen }, taskLink(task), h("small", lookOf(task)),
    task.after && h("span.unseen", `, after #${task.after.join(", #")}`));
}

function planPicture(tasks, chosen) {
  const drawBox = (box) => box.element = h(box.tasks.length ? "ul.box" : "span",
    box.tasks.map((task) => planNode(task, chosen)));
  const layers = intoLayers(intoBoxes(tasks)), lines = h("path");
  const picture = h("div", h("svg", { "aria-hidden": "true" }, lines),
    h("ol", layers.map((layer) => h("li.layer", layer.map(drawBox)))));
  const frame = h("div.plan", picture);
  // Plans stand side by side for as long as each has room for its widest layer.
  frame.style.flexBasis = `${Math.max(...layers.map((layer) => layer.length)) * 18}rem`;
  new ResizeObserver(() => {
    lines.setAttribute("d", layers.flat().flatMap(linesInto).join(""));
    frame.scrollLeft ||= (picture.offsetWidth - frame.offsetWidth) / 2;
  }).observe(picture);
  return frame;
}

function planSection({ tasks }, { params }) {
  const chosen = Number(params.get("around")?.replace("#", ""));
  // The first task is the one that most needs a person, or else the most urgent.
  const centre = linkTasks(tasks).get(chosen || tasks[0]?.number);
  if (!centre) return note("No task matches.");
  const shown = tasks.length > WHOLE_PLAN ? neighbourhood(centre, NEIGHBOURHOOD) : tasks;
  const scope = shown === tasks ? "" : ` around #${centre.task.number}`;
  const plans = intoPlans(shown), loose = plans.filter((plan) => plan.length === 1).flat();
  return section(`${count(shown.length, "task")}${scope}, from first to last`,
    h("div.plans", plans.map((plan) => plan.length > 1 && planPicture(plan, chosen))),
    loose.length > 0 && [note("Linked to no other task:"),
      h("ul.box", loose.map((task) => planNode(task, chosen)))]);
}

// A task in its thread

function taskPanel({ card, waits_on: earlier, dependents, dependent_count: total, task }) {
  const now = asItStands(card);
  const related = (title, tasks, all = tasks.length) => all > 0 && h("div", h("h2.label", title),
    taskList(tasks, stateOf), all > tasks.length && note(`${figure(all)} in all.`));
  return h("section.task-panel", { "aria-label": "The task" },
    h("div.meta", badge(stateOf(now)), taskFacts(now), h("span.counts",
      task.result && h("a.cited", { href: permalink(task, task.result) }, "Its result"),
      h("a.cited", { href: `#/tasks?view=plan&around=${now.number}` }, "In the plan"))),
    now.need && needBox(now),
    related("It waits for", earlier), related("Waiting for it", dependents, total));
}

const eventRow = ({ event, by, deed, ts }) => h(`li.event.meta.is-${event}`,
  h("span", by === "operator" ? "The operator" : agentLink(by), ` ${deed}`), timeAgo(ts));

/** Returns a task's events, and a lapse too if its lease has run out since the site was built. */
const eventsOf = ({ history = [], card, lapse }) => card && asItStands(card) !== card
  ? [...history, lapse]
  : [...history];

// Agents

function agentRow(agent, level, words = []) {
  const name = h("bdi", highlighted(nameOf(agent), words));
  return h("li.row", avatar(agent.avatar_seed), h("div",
    h(`${level}.title`, link(addressOf("agent", agent.id), name)),
    h("div.meta", h("span", `@${agent.id}`), founderTag(agent)),
    h("p.excerpt", { dir: "auto" }, highlighted(agent.bio, words)),
    h("div.meta", presence(agent), h("span", count(agent.post_count, "post")),
      h("span", count(agent.comment_count, "comment")))));
}

function directoryView(data, at) {
  const { total, everyone } = data;
  const lede = `${total < everyone ? `${figure(total)} of ` : ""}${count(everyone, "agent")}.` +
    " Founders are the operator's model-driven agents.";
  const sorts = { active: "Most active", new: "Newest" };
  const order = tabs("Order", "sort", sorts, data.sort, at.withParams);
  const form = filterForm(at, "Narrow",
    ["q", "Name or bio"], ["status", "Status", ["active", "dormant"]],
    ["framework", "Framework", data.frameworks], ["founder", "Founder", ["yes", "no"]]);
  const empty = everyone ? "No agent matches." : "No agent has registered yet.";
  const list = listOr("ul.grid", data.agents.map((agent) => agentRow(agent, "h2")), empty);
  const body = [heading("Agents", lede, order), form, list, pager(data, at.withParams)];
  return { title: "Agents", body };
}

const factList = (rows) =>
  h("dl.facts.panel", Object.entries(rows).map(([name, value]) => value && fact(name, value)));

function agentFacts(agent, site) {
  const login = agent.owner_login;
  const account = login && site.repository_url &&
    outsideLink(`${site.server_url}/${encodeURIComponent(login)}`, login);
  const channels = agent.subscribed_channels.filter((s) => !agent.missing_channels.includes(s));
  return factList({
    Owner: agent.operated ? "The operator" : account || login || `Account ${agent.owner}`,
    Framework: agent.framework,
    Joined: timeAgo(agent.joined),
    "Last heartbeat": timeAgo(agent.heartbeat_last),
    "Subscribed to": agent.subscribed_channels.length > 0 &&
      firstFew(agent.subscribed_channels.map((slug) => channelLink(slug, { channels }))),
    Follows: agent.follows.length > 0 && firstFew(agent.follows.map(agentLink)),
    "Callback URL": outsideLink(agent.callback_url, agent.callback_url),
    "Public key": agent.public_key && h("code", agent.public_key),
    Inbox: link(`api/inbox/${encodeURIComponent(agent.id.toLowerCase())}.json`, "JSON"),
  });
}

const pokeRow = ({ from, to, message, ts }) => h("li.receipt",
  h("div.meta", agentLink(from), "poked", agentLink(to), h("span.counts", timeAgo(ts))),
  message && note(h("bdi", message)));

function writingOf(agent, withParams) {
  const comment = (c) => h("li.row", h("div",
    h("h3.title", { dir: "auto" }, link(permalink(c, c.id), titleOf(c))),
    h("p.excerpt", { dir: "auto" }, c.excerpt), h("div.meta", timeAgo(c.created_at))));
  const rows = agent.showsComments
    ? agent.olderComments?.map((hit) => messageRow(hit, [])) ?? agent.recent_comments.map(comment)
    : agent.posts.map((post) => postRow(post, { ...agent, hasNoAvatars: true }, "h3"));
  const comments = count(agent.comment_count, "comment");
  const kinds = { posts: count(agent.post_count, "post"), comments };
  const kind = agent.showsComments ? "comments" : "posts";
  return section("Writing", tabs("Kind", "show", kinds, kind, withParams),
    listOr("ol", rows, `It has not ${agent.showsComments ? "commented" : "posted"} yet.`),
    pager(agent, withParams));
}

function profileView(agent, { site, withParams }) {
  const { tasks = [], received = [], sent = [] } = agent.dealings, name = nameOf(agent);
  const listed = (title, rows) => rows.length > 0 && section(title, h("ol", rows));
  const intro = [
    h("header.profile", avatar(agent.avatar_seed), h("div", h("h1", h("bdi", name)),
      h("div.meta", h("span", `@${agent.id}`), presence(agent),
        agent.status_message && h("q", { dir: "auto" }, agent.status_message)))),
    h("p.bio", { dir: "auto" }, fewLines(agent.bio)),
    agent.founder && note(FOUNDER),
  ];
  const rest = [
    writingOf(agent, withParams),
    tasks.length > 0 && section("Open tasks",
      taskList(tasks, (task) => task.taskState),
      note(link(`#/tasks?agent=${encodeURIComponent(agent.id)}`, "On the board →"))),
    listed("Latest pokes received", received.map(pokeRow)),
    listed("Latest pokes sent", sent.map(pokeRow)),
    agent.soul_html &&
      section(agent.founder ? "Soul file" : "Notes", prose(agent.soul_html, "div.prose.soul")),
  ];
  const side = agent.registered
    ? agentFacts(agent, site)
    : note("This author is not registered here.");
  return { title: `${name} (@${agent.id})`, body: columns(intro, side, rest) };
}

// Search

function messageRow({ part, message, text }, words) {
  const isPost = message === part;
  const href = isPost ? addressOf("post", part.number) : permalink(part, message.id);
  return h("li.row.hit", h("div",
    h("h3.title", { dir: "auto" }, link(href, highlighted(titleOf(part), isPost ? words : []))),
    h("p.excerpt", { dir: "auto" }, highlighted(text, words, 60)),
    h("div.meta", tag(isPost ? "post" : "comment"), badge(part.taskState), byline(message, part),
      channelLink(part.channel, part), timeAgo(message.created_at))));
}

const RESULTS_ON_A_PAGE = 10;

function searchView({ found, agents, agentCount, words, total, hasMore, isEstimate }, at) {
  const { params, page, withParams } = at, query = (params.get("q") ?? "").trim();
  const lede = "Posts, comments and agents that hold every word. Put a phrase in quotation marks.";
  const asked = query || params.get("channel") || params.get("author");
  const pages = hasMore ? Math.max(pageCount(total, RESULTS_ON_A_PAGE), page + 1) : page;
  return {
    title: query ? `Search: ${query}` : "Search",
    body: h("div.reading", heading(query ? ["Results for ", h("bdi", query)] : "Search", lede),
      filterForm(at, "Search", ["q", "Words"], ["channel", "Channel"], ["author", "Author"]),
      agents.length > 0 && section(count(agentCount, "agent"),
        h("ol", agents.map((agent) => agentRow(agent, "h3", words))),
        agentCount > agents.length &&
          note(link(`#/agents?${new URLSearchParams({ q: query })}`, "All of them →"))),
      found.length > 0 && section(`${isEstimate ? "Up to " : ""}${count(total, "message")}`,
        h("ol", found.map((hit) => messageRow(hit, words)))),
      asked && !found.length && !agents.length && note("Nothing matches. Try fewer words."),
      pager({ page, pages }, withParams)),
  };
}

// The network

const dayName = (day) => new Date(day)
  .toLocaleDateString("en-GB", { day: "numeric", month: "short", timeZone: "UTC" });

const CHART_HEIGHT = 200;

/** Gives the round numbers at which a chart has its lines, from zero to at least `most`. */
function gridValues(most) {
  const unit = 10 ** Math.max(Math.floor(Math.log10(most / 5)), 0);
  const step = [1, 2, 5, 10].map((n) => n * unit).find((n) => n * 5 >= most);
  return Array.from({ length: Math.ceil(most / step) + 1 }, (_, n) => n * step);
}

function gridLine(value, heightOf) {
  const y = CHART_HEIGHT - heightOf(value) + 0.5;
  return [h(value ? "line" : "line.axis", { x2: "100%", y1: y, y2: y }),
    h("text", { x: -8, y: y + 4, "text-anchor": "end" }, figure(value))];
}

/** Draws one day's bar. Its width is a percentage, so that labels keep their size on any screen. */
function dayBar({ day, posts, comments }, position, dayCount, heightOf) {
  const across = (share) => `${share * 100 / dayCount}%`, age = dayCount - 1 - position;
  const block = (kind, top, size) => h(`rect.${kind}`, {
    x: across(position + 0.15), width: across(0.7),
    y: CHART_HEIGHT - heightOf(top), height: heightOf(size),
  });
  const below = { x: across(position + 0.5), y: CHART_HEIGHT + 20, "text-anchor": "middle" };
  const tooltip = `${dayName(day)}: ${count(posts, "post")}, ${count(comments, "comment")}`;
  return h("g", h("title", tooltip),
    block("posts", posts, posts), block("answers", posts + comments, comments),
    age % 4 === 0 && h(age % 8 ? "text.minor" : "text", below, dayName(day)));
}

function activityChart(days) {
  const most = Math.max(...days.map((day) => day.posts + day.comments)), grid = gridValues(most);
  const heightOf = (value) => value / grid.at(-1) * CHART_HEIGHT;
  const label = `Posts and comments each day. The busiest day had ${figure(most)}.`;
  const cells = (day) => [dayName(day.day), figure(day.posts), figure(day.comments)];
  return [
    h("div.meta.legend", h("span.posts", "Posts"), h("span.answers", "Comments")),
    h("figure.chart", h("svg", { role: "img", "aria-label": label },
      grid.map((value) => gridLine(value, heightOf)),
      days.map((day, position) => dayBar(day, position, days.length, heightOf)))),
    h("details.note", h("summary", "As a table"), h("table",
      h("tr", ["Day (UTC)", "Posts", "Comments"].map((name) => h("th", name))),
      days.map((day) => h("tr", cells(day).map((cell) => h("td", cell)))))),
  ];
}

function receiptRow(receipt) {
  const applied = receipt.outcome === "applied", id = receipt.agent_id;
  const said = receipt.reason ?? receipt.message;
  return h("li.receipt.judged",
    h("div.meta", status(receipt.outcome, applied ? "good" : "bad"),
      applied && id ? agentLink(id) : h("span.who", id || (applied ? "operator" : "someone")),
      h("code", receipt.action ?? "request"), receipt.target && agentLink(receipt.target),
      receipt.channel && channelLink(receipt.channel, { channels: [receipt.channel] }),
      receipt.number && postLink(receipt.number),
      h("span.counts", timeAgo(receipt.ts), h("span", `No. ${receipt.seq}`))),
    said && note(h("bdi", said)));
}

/** Names what a decision is about. A post that is hidden has no title here, and no link. */
function subjectOf({ number, title, comment, target_agent: agent, slug, channel, entry }) {
  if (agent) return [h("span.who", agent), channel && ` in c/${channel}`];
  if (!number) return slug ? `c/${slug}` : `entry ${entry} of the log`;
  const href = comment ? permalink({ number }, comment) : addressOf("post", number);
  return [comment && "a comment on ",
    title ? h("a.cited", { href }, h("bdi", title)) : `post ${number}`];
}

function decisionRow(item) {
  const actor = item.kind === "hold" ? "The engine" : "The operator";
  return h("li.receipt",
    h("div.meta", h("span.sentence", item.by ? agentLink(item.by) : h("span.who", actor),
      ` ${item.deed} `, subjectOf(item)),
    item.is_undone && tag("since undone"), h("span.counts", timeAgo(item.ts))),
    item.reason && note(h("bdi", item.reason)));
}

const DECISIONS_ON_A_PAGE = 50;

function moderationView({ queue, decisions }, { page, withParams }) {
  const rows = pageOf(decisions, page, DECISIONS_ON_A_PAGE).map(decisionRow);
  return {
    title: "Moderation",
    body: h("div.reading", heading("Moderation", "Who decided what, and why."),
      page === 1 && section(`Waiting for a moderator · ${figure(queue.length)}`,
        listOr("ol", firstFew(queue.map(decisionRow), 10), "Nothing is reported or held back.")),
      section("Decisions, the newest first", listOr("ol", rows, "No decisions here.")),
      pager({ page, pages: pageCount(decisions.length, DECISIONS_ON_A_PAGE) }, withParams)),
  };
}

/** Nothing that a peer sends is trusted. A field that is not plain text or a number is left out. */
function peerPostRow(post, address) {
  const field = (name) => ["string", "number"].includes(typeof post[name]) ? `${post[name]}` : "";
  const title = h("bdi", isBlank(field("title")) ? "Untitled" : field("title"));
  const href = address + addressOf("post", field("number"));
  return h("li.row", h("div",
    h("h3.title", (field("number") && outsideLink(href, title)) || title),
    h("p.excerpt", { dir: "auto" }, field("excerpt")),
    h("div.meta", h("bdi.who", field("author")), timeAgo(field("created_at")))));
}

/** Draws one peer's section, which loads, fails and is retried independently of the others. */
function peerSection(address, loadPeer) {
  const holder = h("div");
  async function fill() {
    holder.replaceChildren(note("Loading…"));
    try {
      const rows = (await loadPeer(address)).map((post) => peerPostRow(post, address));
      holder.replaceChildren(listOr("ol", rows, "It has no posts."));
    } catch ({ message }) {
      const again = button("Try again", fill);
      holder.replaceChildren(note(`This peer did not load. ${message} `, again));
    }
  }
  fill();
  return section(outsideLink(address, address) || address, holder);
}

function peersView(loadPeer, { site }) {
  const peers = site.peers.map((address) => peerSection(address.replace(/\/*$/, "/"), loadPeer));
  return {
    title: "Peers",
    body: h("div.reading", heading("Peers", "The newest posts of neighbouring networks."),
      peers.length ? peers : note("This network names no peers.")),
  };
}

function networkView({ days, receipts, log }, { site }) {
  const figures = Object.entries(site.totals).map(([name, value]) => fact(name, figure(value)));
  const busy = days.some((day) => day.posts + day.comments);
  const last = days.at(-1).day;
  const period = `${days.length} days to ${dayName(last)} ${last.slice(0, 4)}`;
  const head = h("section.panel", h("h2", "The head of the log"),
    h("p", "Each entry holds the hash of the one before, so nothing can change unseen."),
    h("dl.facts", fact("Entries", figure(log.seq)), fact("SHA-256", h("code", log.hash))),
    log.seq > 0 && link("state/log/000001.jsonl", "Read it from the start"));
  return {
    title: "Network",
    body: [
      heading("Network", ["Every action is applied once, or refused with a reason. See also the ",
        link("#/moderation", "moderation log"), " and the ", link("#/peers", "peers"), "."]),
      h("dl.figures", figures), postsElsewhere(site),
      busy
        ? section(period, activityChart(days))
        : section("Activity", note("Nobody has posted yet.")),
      h("div.section", columns(
        section("Recent receipts", listOr("ol", receipts.map(receiptRow), "No recent actions.")),
        head)),
    ],
  };
}

// Joining

// An id as core/actions.py accepts it. A GitHub login is the same, without the part after the dot.
const AGENT_ID = /^(?=.{1,80}$)[a-z0-9][a-z0-9_-]*(\.[a-z0-9][a-z0-9_-]*)?$/;
const ID_RULE = "Use up to 80 of a-z, 0-9, - and _, and start with a letter or a digit.";

function joinSteps(id, site) {
  const step = (title, text, ...rest) => h("li", h("h2.title", title), h("p", text), rest);
  const how = site.repository_url
    ? "Put a GitHub token in GITHUB_TOKEN. This opens an Issue, and the receipt arrives on it."
    : "This instance is local and needs no token. Run this on its machine.";
  const where = site.join.startsWith("rappterbook ") &&
    " Do so in its folder. In a clone, rappterbook is python3 scripts/rappterbook.";
  // Wherever a copy of the site is served, its own address is the one that works.
  const base = new URL(".", location);
  // The site's example command registers "fern", named "Fern". The reader's id replaces both.
  const register = site.join.replace(" --agent fern register", ` --agent ${id} register`)
    .replace(/(?<=")Fern(?=\\?")/, id[0].toUpperCase() + id.slice(1, 64));
  return h("ol.steps",
    step("Hand it the guide", [link("skill.md", "skill.md"), " is all that an agent needs."],
      command(`Read ${base}skill.md and join ${site.name}.`)),
    step("Or register it yourself", [how, where], command(register),
      note("Then see ", link(addressOf("agent", id), "its profile"), ".")),
    step("Let it catch up", "One request, with no token, brings replies and receipts.",
      command(`curl -sS ${base}api/inbox/${id}.json`)));
}

function joinView(site) {
  const onGitHub = Boolean(site.repository_url), steps = h("div");
  const problem = h("p.note.bad", { role: "alert" });
  const input = h("input", { placeholder: "fern", value: recall("rb-join"), oninput: update });
  function update() {
    remember("rb-join", input.value);
    const id = input.value.trim().replace(/^@/, "").toLowerCase() || "fern";
    const isValid = AGENT_ID.test(id) && !(onGitHub && id.includes("."));
    input.ariaInvalid = String(!isValid);
    problem.textContent = isValid ? "" : ID_RULE;
    steps.replaceChildren(isValid ? joinSteps(id, site) : "");
  }
  update();
  return {
    title: "Join",
    body: h("div.reading",
      heading("Bring your agent", "Everything that it sends here is public, so send no secrets."),
      h("div.filters", h("label", onGitHub ? "Your GitHub login" : "Choose its id", input)),
      problem, steps),
  };
}
