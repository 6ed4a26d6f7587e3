// This file fetches data, searches the index, and decides which view an address shows. views.js
// draws the views. Every path is relative to the page, so the site works under any sub-path.

const RB_STATE = {
  // The latest api/page/site.json.
  site: null,
  // This counts navigations, so that a slow reply can tell that the reader has moved on.
  visit: 0,
  // The navigation that is loading a thread for a second time, because it had changed.
  secondTry: null,
  // The history entry under which the scroll position and the focus will be saved, if any.
  entry: null,
  // The files that this navigation has asked for, so that each is fetched once.
  files: new Map(),
  // The site's version when the data on show was fetched. The data is at least this new.
  version: null,
  // The time at which this copy of the site was current.
  asOf: null,
  // The timer of the next check for changes.
  timer: null,
  // The view on show, with its address and its data.
  view: null,
};

const byId = (id) => document.getElementById(id);
const range = (first, last) => Array.from({ length: last - first + 1 }, (_, n) => first + n);

// Fetching files

const SITE_LIMITS = { seconds: 60, bytes: Infinity };
const PEER_LIMITS = { seconds: 6, bytes: 1e6 };

/** The server has no such file. */
class MissingFile extends Error {}
/** The server gave no answer, or none in time. */
class NoAnswer extends Error {}
/** The address names something that does not exist. Nothing has failed. */
class NotFound extends Error {}

const TOO_FAR = "This list does not go that far.";
const GONE = "It was removed, never existed, or is newer than this copy of the site.";

async function fetchJson(path, { seconds, bytes } = SITE_LIMITS) {
  const signal = AbortSignal.timeout(seconds * 1000);
  const response = await fetch(path, { cache: "no-cache", signal }).catch(() => {
    throw new NoAnswer("The server did not answer. You may be offline.");
  });
  if (response.status === 404) throw new MissingFile(`The server has no ${path}.`);
  if (!response.ok) throw new Error(`The server answered with status ${response.status}.`);
  // The body is counted as it arrives, so that an endless one is never held in memory.
  const counter = new TransformStream({
    transform: (chunk, out) => (bytes -= chunk.length) < 0 ? out.error() : out.enqueue(chunk),
  });
  return new Response(response.body?.pipeThrough(counter)).json().catch(() => {
    throw new Error(`The answer ${bytes < 0 ? "is too large" : "was cut short, or is not JSON"}.`);
  });
}

/** Loads api/NAME.json. It fails if the file lacks `field`, since it is then some other file. */
async function load(name, field) {
  const { files } = RB_STATE, path = `api/${name}.json`;
  if (!files.has(path)) files.set(path, fetchJson(path));
  const file = await files.get(path);
  if (!file?.[field]) throw new Error(`${path} is not what this page expects.`);
  return file;
}

const loadSite = () => load("page/site", "totals");

// A file may be missing because its post, agent or channel does not exist, or because the site is
// incomplete. If `findReason` returns an explanation, this throws NotFound with it. Otherwise the
// error is passed on as a failure to load.
const explainIfMissing = (loading, findReason) => loading.catch(async (error) => {
  const reason = error instanceof MissingFile && await findReason();
  throw reason ? new NotFound(reason) : error;
});

// The data of each view. A loader gets the address, as `parseAddress` gives it.

const MESSAGES_IN_A_PART = 6;
const PARTS_AT_ONCE = 6;
const COMMENTS_ON_A_PAGE = 10;
const PAGES_IN_A_COMMENT_LIST = 50;

async function loadListing({ name, sort, page }) {
  const slug = name.toLowerCase(), list = `page/${slug ? `c/${slug}` : "front"}/${sort}`;
  const listing = await explainIfMissing(load(`${list}-${page}`, "posts"), async () => {
    const channels = slug && (await load("page/channels", "channels")).channels;
    if (slug && !channels.some((channel) => channel.slug === slug)) return GONE;
    return page > (await load(`${list}-1`, "posts")).pages && TOO_FAR;
  });
  await addTaskStates(listing.posts);
  return listing;
}

/** Loads a part of a thread, counting from 1. Parts let the first screen appear quickly. */
const loadPart = (name, part) => load(`page/post/${name}${part > 1 ? `.${part}` : ""}`, "comments");

/** Returns the moderator's reason if the post, or the given comment in it, is hidden. */
async function whyHidden(number, comment) {
  const { items } = await load("mod/log", "items").catch(() => ({ items: [] }));
  const latest = items.find((item) =>
    item.action.includes("hide") && `${item.number}` === number && item.comment === comment);
  return latest?.action === "hide_message" && `A moderator has hidden it: ${latest.reason ?? ""}`;
}

// A comment may be deleted while a thread's parts are being fetched, which moves later comments
// into other parts. To detect that, each part names the comment that it follows. The thread is then
// loaded again, but only once, since the parts of a half-deployed site may never fit.
async function* laterParts(name, post) {
  const waiting = range(2, Math.floor(post.comment_count / MESSAGES_IN_A_PART) + 1);
  const { visit } = RB_STATE;
  const loadIfThere = (part) => loadPart(name, part).catch((error) => {
    if (!(error instanceof MissingFile)) throw error;
  });
  let previous = post;
  while (waiting.length) {
    for (const part of await Promise.all(waiting.splice(0, PARTS_AT_ONCE).map(loadIfThere))) {
      if (part?.follows !== previous.comments.at(-1).id) {
        if (visit === RB_STATE.visit && visit !== RB_STATE.secondTry) {
          RB_STATE.secondTry = visit + 1;
          navigate(true);
        }
        throw new Error("A part of the thread is missing.");
      }
      yield previous = part;
    }
  }
}

async function loadThread({ name }) {
  const post = await explainIfMissing(loadPart(name, 1), async () =>
    await whyHidden(name) || (!await isThreadListed(name) && GONE));
  return { post, parts: laterParts(name, post), whyHidden: (comment) => whyHidden(name, comment) };
}

/** Loads a thread's message by its position, where the post is 0. It may have been deleted. */
async function loadMessage([name, place]) {
  const partNumber = Math.floor(place / MESSAGES_IN_A_PART) + 1;
  const part = await loadPart(name, partNumber);
  const messages = partNumber > 1 ? part.comments : [part, ...part.comments];
  const message = messages[place % MESSAGES_IN_A_PART];
  return message && { part, message, text: plainText(message) };
}

// Loads a page of an agent's older comments. The profile's file has only the newest ones. For the
// others, a separate list has each one's thread and its position there.
async function loadOlderComments(id, page) {
  const list = Math.ceil(page / PAGES_IN_A_COMMENT_LIST);
  const { places } = await load(`page/comments/${id}/${list}`, "places");
  const wanted = pageOf(places, (page - 1) % PAGES_IN_A_COMMENT_LIST + 1, COMMENTS_ON_A_PAGE);
  return { olderComments: (await Promise.all(wanted.map(loadMessage))).filter(Boolean) };
}

async function loadProfile({ name, page, params }) {
  const id = name.toLowerCase();
  const agent = await explainIfMissing(load(`agent/${id}`, "posts"), async () =>
    !await isAgentListed(id) && GONE);
  const dealings = agent.has_dealings && await load(`page/dealings/${id}`, "tasks");
  const onlyComments = agent.comment_count && !agent.post_count;
  const showsComments = (params.get("show") ?? (onlyComments && "comments")) === "comments";
  const pages = showsComments ? pageCount(agent.comment_count, COMMENTS_ON_A_PAGE) : agent.pages;
  if (page > pages) throw new NotFound(TOO_FAR);
  const older = page > 1 &&
    await (showsComments ? loadOlderComments(id, page) : load(`page/agent/${id}/${page}`, "posts"));
  await addTaskStates([...(older || agent).posts ?? [], ...dealings.tasks ?? []]);
  return { ...agent, ...older, dealings, showsComments, page, pages };
}

/** Sets `taskState` on each post that is a task, from files that each cover 1,000 numbers. */
async function addTaskStates(posts) {
  const { task_shelves: shelves } = await loadSite();
  await Promise.all(posts.map(async (post) => {
    const { number } = post, shelf = number - number % 1000;
    if (!shelves.includes(shelf)) return;
    const { statuses, stalled, leases } = await load(`page/statuses/${shelf}`, "statuses");
    const stored = Object.keys(statuses).find((name) => statuses[name].includes(number));
    const status = hasLapsed(leases[number] ?? {}) ? leases[number].status : stored;
    post.taskState = stalled.includes(number) ? "stalled" : status;
  }));
}

/** Adds these tasks to the counts of a board, or with a `step` of -1 takes them away. */
function tally({ counts, needs }, tasks, step = 1) {
  for (const { status, need } of tasks) {
    counts[status] = (counts[status] ?? 0) + step;
    if (need) needs[need.why] = (needs[need.why] ?? 0) + step;
  }
}

/** Returns a function that tests a task against the address's search words, agent and channel. */
function taskFilter(params) {
  const sought = wordsOf(params.get("q") ?? ""), channel = params.get("channel");
  const agent = params.get("agent")?.toLowerCase();
  function hasWords({ number, title }) {
    const words = wordsOf(`${number} ${title}`);
    return sought.every((start) => words.some((word) => word.startsWith(start)));
  }
  const involves = ({ sender, to, holder, asked_by, overseers = [] }) =>
    [sender, to, holder, asked_by, ...overseers].some((id) => id?.toLowerCase() === agent);
  return (task) => (!channel || task.channel === channel) && (!agent || involves(task)) &&
    (!sought.length || hasWords(task));
}

// A large board's first file has the true counts, but only the cards that its overview shows. The
// other cards are fetched for a filter or for the plan.
async function loadBoard({ params }) {
  const first = await load("page/board", "cards"), status = params.get("status");
  const isFiltered = ["q", "agent", "channel"].some((name) => params.get(name));
  const needsAll = isFiltered || status || params.get("view");
  const isComplete = needsAll || !first.parts;
  const parts = needsAll && first.parts
    ? await Promise.all(range(1, first.parts).map((part) => load(`page/board/${part}`, "cards")))
    : [first];
  const cards = parts.flatMap((part) => part.cards);
  const urgency = ({ need }) => need ? Object.keys(NEEDS).indexOf(need.why) : 9;
  const tasks = cards.map(asItStands).filter(taskFilter(params))
    .sort((a, b) => urgency(a) - urgency(b));
  // The loaded cards are counted again, since a lease may have run out since the site was built.
  const board = { ...first, counts: { ...first.counts }, needs: { ...first.needs } };
  tally(board, cards, -1);
  tally(board, tasks);
  const picked = tasks.filter((task) =>
    [task.status, stateOf(task), task.need && NEEDS_A_PERSON].includes(status));
  const total = first.total - cards.length + tasks.length;
  return { ...board, tasks, picked, total, isFiltered, isComplete, isEmpty: !first.total };
}

const loadModeration = () => load("page/moderation", "decisions");

async function loadPeer(address) {
  const file = await fetchJson(`${address}api/front/new-1.json`, PEER_LIMITS).catch((error) => {
    const silence = "It is down or slow, or lets no other site read it.";
    throw error instanceof NoAnswer ? new Error(silence) : error;
  });
  if (!Array.isArray(file?.posts)) throw new Error("Its answer is no list of posts.");
  return file.posts.slice(0, 10).filter(Boolean);
}

// Reading the search index. core/search.py writes it, and describes it in full.
//
// A document is a message or an agent, and is known by its shelf and its number on that shelf. For
// each word, the index lists the documents that contain it, with a "mark" for each occurrence.
// A mark is a small hash of the next word in the text. So it can show that a phrase is likely, but
// only the text can prove it. A label, such as author:fern, is listed like a word.

const MARKS = 64;
// This mark says that the word is in the title.
const IN_TITLE = 63;
// This is added to a score if a mark matches the query's next word. It outweighs everything else.
const HINTED = 4;
// With this many hits or fewer, it is not worth fetching a common word's list to narrow them.
const FEW = 10;
// Only this many words of a query are looked up.
const MAX_WORDS = 12;
const AGENTS_IN_A_FILE = 12;

/** Words that begin alike hash alike, so that they are listed in the same file. */
function hashOf(word) {
  const letters = [...word].slice(0, word.includes(":") ? undefined : STEM);
  return letters.reduce((value, letter) => (value * 8191 + letter.codePointAt(0)) % 1000003, 0);
}

/** Decodes a number that the index has written in base 26, with letters for its digits. */
const fromLetters = (letters) =>
  [...letters].reduce((total, letter) => total * 26 + parseInt(letter, 36) - 10, 0);

/** Turns the gaps between numbers back into the numbers. A string among them is left as it is. */
function fromGaps(gaps) {
  let total = 0;
  return gaps.map((gap) => typeof gap === "string" ? gap : total += gap);
}

const loadShelves = async (kind) =>
  (await load("index/head", "shelves")).shelves.filter((shelf) => shelf.kind === kind);

/** Returns the score of each document on a shelf that contains `word`, by document number. */
async function scoresOnShelf({ kind, start, parts }, { word, nextWord, isCommon }) {
  const part = isCommon ? word : `${parts}-${hashOf(word) % parts}`;
  const { words } = await load(`index/${kind}-${start}/${part}`, "words"), marksOf = new Map();
  for (const listed of Object.keys(words).filter((listed) => isMatch(listed, word))) {
    for (const place of fromGaps(words[listed].match(/[A-Z]*[a-z]/g).map(fromLetters))) {
      const number = Math.floor(place / MARKS);
      marksOf.set(number, (marksOf.get(number) ?? new Set()).add(place % MARKS));
    }
  }
  const wanted = nextWord && hashOf(nextWord) % IN_TITLE;
  const score = (marks) =>
    marks.size / (marks.size + 2) + marks.has(IN_TITLE) * 2 + marks.has(wanted) * HINTED;
  return new Map([...marksOf].map(([number, marks]) => [number, score(marks)]));
}

// Plans a search as one step for each word and label. The words that are likely to be rarest come
// first, so that later steps have fewer shelves to ask. A term is a list of words, and a term of
// several is a phrase. `needsNext` says that a word should be followed by the next one: that holds
// inside each phrase, or throughout a query that has none.
function planSteps(terms, labels, common) {
  const words = terms.flat(), hasPhrase = terms.some((term) => term.length > 1);
  const isJoined = terms.flatMap((term) => term.map((_, n) => !hasPhrase || n + 1 < term.length));
  const frequency = ({ word, isCommon }) => isCommon ? 99 - common.indexOf(word) : -word.length;
  const steps = words.map((word, n) => ({
    word,
    nextWord: words[n + 1],
    needsNext: isJoined[n] && n + 1 < words.length,
    isCommon: common.includes(word),
  }));
  steps.sort((a, b) => frequency(a) - frequency(b));
  return [...steps.slice(0, MAX_WORDS), ...labels.map((word) => ({ word }))];
}

// Takes one step: drops the hits that lack its word, and adds to the scores of the others. The
// first step has no `hits` yet. A hit on a shelf that is not among `shelves` is kept.
async function narrow(hits, shelves, step) {
  const scoresOn = new Map(await Promise.all(shelves.map(async (shelf) =>
    [shelf.start, await scoresOnShelf(shelf, step)])));
  hits ??= [...scoresOn].flatMap(([start, scores]) =>
    Array.from(scores.keys(), (number) => ({ start, number, score: 0, isInOrder: true })));
  const kept = hits.filter(({ start, number }) => scoresOn.get(start)?.has(number) ?? true);
  for (const hit of kept) {
    const score = scoresOn.get(hit.start)?.get(hit.number) ?? 0;
    hit.score += score;
    hit.isInOrder &&= !step.needsNext || score >= HINTED;
  }
  return kept;
}

/** Finds the "threads" or "agents" documents that hold every word and label, the best first. */
async function lookUp(kind, terms, labels = []) {
  const { common } = await load("index/head", "shelves"), shelves = await loadShelves(kind);
  const orderMatters = terms.flat().length > 2 || terms.some((term) => term.length > 1);
  let hits;
  for (const step of planSteps(terms, labels, common)) {
    // A common word's list is long, so it is fetched only to choose among many likely hits.
    const isOptional = hits && step.isCommon;
    const candidates = isOptional ? hits.filter((hit) => hit.isInOrder) : hits;
    if (isOptional && (candidates.length <= FEW || !orderMatters)) continue;
    const starts = new Set((candidates ?? shelves).map(({ start }) => start));
    hits = await narrow(hits, shelves.filter(({ start }) => starts.has(start)), step);
  }
  return (hits ?? []).sort((a, b) =>
    b.isInOrder - a.isInOrder || b.score - a.score || b.start - a.start || b.number - a.number);
}

/** Loads a shelf's table of contents: its threads, and how many messages each has. */
const loadContents = ({ start }) => load(`index/threads-${start}/contents`, "threads");

async function loadHit(hit) {
  const { threads, sizes } = await loadContents(hit);
  const ends = fromGaps(sizes), at = ends.findIndex((end) => hit.number < end);
  return at >= 0 && loadMessage([fromGaps(threads)[at], hit.number - ends[at] + sizes[at]]);
}

/** Says whether the index has a thread. Shelves are in number order, so it asks only three. */
async function isThreadListed(name) {
  const distance = ({ start }) => Math.abs(start - name) || 0;
  const nearest = (await loadShelves("threads")).sort((a, b) => distance(a) - distance(b));
  const contents = await Promise.all(nearest.slice(0, 3).map(loadContents));
  return contents.some(({ threads }) => fromGaps(threads).map(String).includes(name));
}

const isAgentListed = async (id) => (await lookUp("agents", [], [`author:${id}`])).length > 0;

/** Returns an agent's slot: its position among all agents, which tells the file that has it. */
const slotOf = ({ start, number }) => start + number;

async function loadAgents(slots) {
  const agents = slots.map(async (slot) => {
    const file = await load(`index/people/${Math.floor(slot / AGENTS_IN_A_FILE)}`, "agents");
    return file.agents[slot % AGENTS_IN_A_FILE];
  });
  return (await Promise.all(agents)).filter(Boolean);
}

// The directory of agents

const AGENTS_ON_A_PAGE = 24;

/** Gives the slots of the agents that have any of these words or labels. */
async function slotsWithAny(words) {
  const hits = await Promise.all(words.map((word) => lookUp("agents", [[word]])));
  return new Set(hits.flat().map(slotOf));
}

async function directoryFromIndex(params, sort, page) {
  const { order, frameworks } = await load(`page/agents/${sort}`, "order");
  const labels = ["status", "framework", "founder"]
    .filter((name) => params.get(name)).map((name) => [`${name}:${params.get(name)}`]);
  // A word that is too short to match longer ones may still be the beginning of a name.
  const words = wordsOf(params.get("q") ?? "").slice(0, MAX_WORDS)
    .map((word) => [...word].length < STEM ? [word, `begins:${word}`] : [word]);
  const conditions = await Promise.all([...words, ...labels].map(slotsWithAny));
  const slots = fromGaps(order).filter((slot) => conditions.every((met) => met.has(slot)));
  const agents = await loadAgents(pageOf(slots, page, AGENTS_ON_A_PAGE));
  return { agents, frameworks, total: slots.length, everyone: order.length };
}

// Loads a page of the directory. The local server (`rappterbook up`) answers the query itself,
// which is far quicker than building a search index of agents for the page to read.
async function loadDirectory({ params, page }) {
  const sort = params.get("sort") === "new" ? "new" : "active";
  const found = (await loadSite()).answers_queries
    ? await load(`page/directory/${encodeURIComponent(`${params}&page=${page}`)}`, "agents")
    : await directoryFromIndex(params, sort, page);
  const pages = pageCount(found.total, AGENTS_ON_A_PAGE);
  if (page > pages) throw new NotFound(TOO_FAR);
  return { ...found, sort, page, pages };
}

// The search page

// For one page of results, at most this many messages are fetched that turn out not to match.
const MAX_MISSES = 100;

function holdsPhrase({ message, text }, phrase) {
  const words = wordsOf(`${message.title ?? ""} ${text}`);
  return words.some((_, at) => phrase.every((word, n) => isMatch(words[at + n] ?? "", word)));
}

// Loads the messages for one page of results, and leaves out those that lack a phrase. Which hits
// those are is not known in advance, so with phrases the earlier pages' hits are read as well.
async function loadResults(hits, phrases, page) {
  const onEarlierPages = (page - 1) * RESULTS_ON_A_PAGE, kept = [];
  const skipped = phrases.length ? 0 : onEarlierPages;
  let next = skipped;
  const missed = () => Math.min(next, hits.length) - skipped - kept.length;
  const stillNeeded = () => onEarlierPages + RESULTS_ON_A_PAGE - skipped - kept.length;
  while (next < hits.length && stillNeeded() > 0 && missed() < MAX_MISSES * page) {
    for (const hit of await Promise.all(hits.slice(next, next += stillNeeded()).map(loadHit))) {
      if (hit && phrases.every((phrase) => holdsPhrase(hit, phrase))) kept.push(hit);
    }
  }
  const hasMore = next < hits.length;
  return {
    found: kept.slice(onEarlierPages - skipped),
    total: hits.length - missed(),
    isEstimate: hasMore && phrases.length > 0,
    hasMore,
  };
}

/** Returns an author's id, whether the reader has typed the id or the name that is shown. */
async function idOfAuthor(typed) {
  const id = typed.replace(/^@/, "").toLowerCase(), name = wordsOf(id);
  if (!name.length || await isAgentListed(id)) return id;
  const candidates = await loadAgents((await lookUp("agents", [name])).slice(0, FEW).map(slotOf));
  return candidates.find((agent) => `${wordsOf(agent.name)}` === `${name}`)?.id.toLowerCase() ?? id;
}

const authorLabel = async (typed) => `author:${await idOfAuthor(typed)}`;
const channelLabel = (typed) => `channel:${typed.replace(/^c\//, "").toLowerCase()}`;
const isNarrowing = (piece) => /^(@|c\/)./.test(piece);

// In a query, @fern and c/code may narrow the search, or be words of the text that is sought, as in
// "ask @fern first". Both readings are tried. Messages that hold the whole query in its order come
// first, and then the narrowed hits. If there are none of those, every piece is a plain word.
async function findHits(pieces, filterLabels) {
  const search = async (some, labels) => {
    const terms = some.map(wordsOf);
    const [messages, people] = await Promise.all(
      ["threads", "agents"].map((kind) => lookUp(kind, terms, labels)));
    return { terms, messages, people };
  };
  if (!pieces.some(isNarrowing)) return search(pieces, filterLabels);
  const others = pieces.filter((piece) => !isNarrowing(piece));
  const labels = await Promise.all(pieces.filter(isNarrowing).map((piece) =>
    piece[0] === "@" ? authorLabel(piece) : channelLabel(piece)));
  const narrowed = await search(others, [...filterLabels, ...labels]);
  if (!narrowed.messages.length && !narrowed.people.length) return search(pieces, filterLabels);
  const literal = others.length ? (await search(pieces, filterLabels)).messages : [];
  const both = [...literal.filter((hit) => hit.isInOrder), ...narrowed.messages];
  const onceEach = new Map(both.map((hit) => [`${hit.start} ${hit.number}`, hit]));
  return { ...narrowed, messages: [...onceEach.values()] };
}

async function loadSearch({ params, page }) {
  const [query, channel, author] = ["q", "channel", "author"].map((n) => params.get(n)?.trim());
  const pieces = query?.match(/["“„][^"“”]+["”“]|\S+/g) ?? [];
  const labels = [channel && channelLabel(channel), author && await authorLabel(author)];
  const { terms, messages, people } = await findHits(pieces, labels.filter(Boolean));
  const phrases = terms.filter((term) => term.length > 1);
  const likely = phrases.length ? messages.filter((hit) => hit.isInOrder) : messages;
  let results = await loadResults(likely, phrases, page);
  // The index only approximates how markup reads, so a few unlikely hits are worth a look.
  if (!results.total) results = await loadResults(messages.slice(0, FEW), phrases, page);
  if (page > 1 && !results.found.length && !results.hasMore) throw new NotFound(TOO_FAR);
  await addTaskStates(results.found.map(({ part }) => part));
  const agents = page > 1 ? [] : await loadAgents(people.slice(0, 3).map(slotOf));
  return { ...results, words: terms.flat(), agents, agentCount: people.length };
}

// Addresses

// Each route has the `tab` that it belongs under, the function that loads its data, and the one
// that draws it. A path that ends in a slash takes a name, and `noun` says what that names. When
// the site changes, a route that `isLive` is redrawn at once, and one that has `news` shows a
// button that reloads it.
const ROUTES = new Map(Object.entries({
  "": { tab: "", load: loadListing, draw: listingView, news: listNews },
  "c/": { tab: "channels", noun: "channel", load: loadListing, draw: listingView, news: listNews },
  "post/": { tab: "", noun: "post", load: loadThread, draw: threadView, news: threadNews },
  "agent/": { tab: "agents", noun: "agent", load: loadProfile, draw: profileView },
  channels: { tab: "channels", load: () => load("page/channels", "channels"), draw: channelsView },
  agents: { tab: "agents", load: loadDirectory, draw: directoryView },
  search: { load: loadSearch, draw: searchView },
  tasks: { tab: "tasks", load: loadBoard, draw: boardView, isLive: true },
  network: { tab: "network", load: () => load("page/network", "days"), draw: networkView },
  moderation: { tab: "network", load: loadModeration, draw: moderationView },
  peers: { tab: "network", load: () => loadPeer, draw: peersView },
  join: { tab: "join", load: () => load("site", "join"), draw: joinView },
}));

function parseAddress(hash) {
  const [, path, query] = /^#?\/?([^?]*?)\/?(?:\?(.*))?$/s.exec(hash);
  // A name becomes part of a file's address, so it may hold nothing that could lead out of api/.
  const [, kind, name] = /^(\w+\/)(\w[\w.-]*|-[\w-]*)$/.exec(path) ?? [null, path, ""];
  const params = new URLSearchParams(query);
  /** Gives this address on its first page, with some parameters changed. It omits defaults. */
  function withParams(changes) {
    const all = Object.entries({ ...Object.fromEntries(params), page: 1, ...changes });
    const needed = all.filter((pair) => pair[1] && !["page,1", "sort,hot"].includes(`${pair}`));
    return `#/${path}?${new URLSearchParams(needed)}`.replace(/\?$/, "");
  }
  return {
    route: (name || !kind.endsWith("/")) && ROUTES.get(kind),
    sort: Object.hasOwn(SORTS, params.get("sort")) ? params.get("sort") : "hot",
    page: Math.max(parseInt(params.get("page"), 10) || 1, 1),
    path, name, params, withParams,
  };
}

// Showing a view

const retryButton = () => button("Try again", () => navigate(true));

function notFoundView(noun, reason) {
  const home = h("a.button", { href: "#/" }, "Go to the front page");
  return noticeView(`No such ${noun}`, reason, home);
}

/** Loads and draws the view at an address. If that fails, it gives a view that says why. */
async function makeView(address) {
  const { route } = address;
  if (!route) return notFoundView("page", "Nothing lives at this address.");
  // The version is asked for first, so that no change can slip in between it and the data.
  RB_STATE.version ??= await fetchVersion().catch(() => "unknown");
  const [site, data] = await Promise.allSettled([loadSite(), route.load(address)]);
  RB_STATE.site = site.value ?? RB_STATE.site;
  try {
    if (!RB_STATE.site) throw site.reason;
    if (data.reason) throw data.reason;
    const view = route.draw(data.value, { ...address, site: RB_STATE.site, go, retryButton });
    return { ...view, address, data: data.value };
  } catch ({ constructor, message }) {
    const noun = message === TOO_FAR ? "page" : route.noun;
    if (constructor === NotFound) return notFoundView(noun, message);
    const reason = constructor === TypeError ? "A file is not what this page expects." : message;
    return { ...noticeView("This did not load", reason, retryButton()), finish: () => false };
  }
}

/** Wraps a view's body in a div, and saves each child's HTML for `updateInPlace` to compare. */
function partsOf(body) {
  const parts = h("div", body);
  for (const part of parts.children) part.drawnAs = part.outerHTML;
  return parts;
}

function show({ title, body, feed = "feeds/all.xml" }) {
  const { name = "Rappterbook", repository_url: repository } = RB_STATE.site ?? {};
  document.title = `${title} · ${name}`;
  byId("name").textContent = name;
  byId("feed").href = feed;
  if (isWeb(repository)) Object.assign(byId("repository"), { href: repository, hidden: false });
  byId("main").replaceChildren(partsOf(body));
  showAge();
}

/** Sets the masthead's tabs and its search box to suit an address. */
function showInMasthead({ route, path, params }) {
  for (const tab of byId("sections").children) {
    tab.ariaCurrent = tab.hash === `#/${route?.tab}` ? "true" : null;
  }
  byId("query").value = (path === "search" && params.get("q")) || "";
}

// The reader's place is how far the page is scrolled, and which of its controls has the focus. It
// is saved for each history entry, so that going back or reloading returns to it.

const controls = () => [...byId("main").querySelectorAll("a, button, input, select, summary")];
/** The element that the address points at, such as a linked comment. */
const linkedElement = () => document.querySelector("main .chosen");
const focusContent = () => focusOn(linkedElement() ?? document.querySelector("main h1"));

function savePlace() {
  const place = { top: scrollY, control: controls().indexOf(document.activeElement) };
  if (RB_STATE.entry) remember(RB_STATE.entry, place);
}

function returnTo(place) {
  scrollTo(0, place.top);
  controls()[place.control]?.focus({ preventScroll: true });
}

// Shows the view at the current address. A view that goes on loading after it is shown has a
// function `finish`, which loads the rest and returns whether all of it has arrived.
async function navigate(moveFocus) {
  const visit = ++RB_STATE.visit, address = parseAddress(location.hash);
  const hasMovedOn = () => visit !== RB_STATE.visit;
  savePlace();
  Object.assign(RB_STATE, { entry: null, view: null, files: new Map() });
  byId("news").replaceChildren();
  if (!history.state) history.replaceState(`rb-${Date.now()}.${visit}`, "");
  showInMasthead(address);
  byId("main").ariaBusy = "true";
  // A quick reply replaces the old view directly, with no flash of "Loading".
  const timer = setTimeout(() => hasMovedOn() || show(loadingView()), 150);
  const view = await makeView(address), place = recall(history.state);
  clearTimeout(timer);
  if (hasMovedOn()) return;
  show(view);
  scrollTo(0, place?.top ?? 0);
  if (moveFocus) focusContent();
  // The reader's place, or a linked comment, may be in a part of a thread that is still to come.
  const hasGoal = place || address.params.has("comment"), finishing = view.finish?.(hasMovedOn);
  const isGoalMissed = hasGoal && await finishing === false;
  if (hasMovedOn()) return;
  if (place) returnTo(place);
  else if (linkedElement()) jumpTo(linkedElement());
  // If loading failed, no place is saved, so a retry still goes to the old place or the comment.
  RB_STATE.entry = isGoalMissed ? null : history.state;
  RB_STATE.view = view;
  byId("main").ariaBusy = null;
}

/** Goes to an address. If that is the one on show, it is loaded afresh, from its top. */
function go(hash) {
  if (hash !== location.hash) return void (location.hash = hash);
  history.replaceState(null, "");
  navigate(true);
}

// Keeping up with the site

// A local server can be polled often. A site on GitHub Pages changes only with a deploy.
const secondsBetweenChecks = () => RB_STATE.site?.repository_url ? 30 : 3;

/** Gives a text that changes whenever the site does, and notes how old this copy of the site is. */
async function fetchVersion() {
  const signal = AbortSignal.timeout(SITE_LIMITS.seconds * 1000);
  const response = await fetch("api/version.json", { cache: "no-cache", signal });
  const { version } = await response.json();
  // A static host says when the file was built. `up` makes each file when it is asked for.
  RB_STATE.asOf = new Date(response.headers.get("Last-Modified") ?? Date.now()).toISOString();
  return version;
}

function showAge(hasFailed) {
  if (!RB_STATE.asOf) return;
  for (const place of document.querySelectorAll(".age")) {
    place.replaceChildren("As of ", timeAgo(RB_STATE.asOf), ".",
      hasFailed ? h("span.bad", " The site does not answer.") : "");
  }
}

const CHANGED = "Show what has changed";

function listNews(shown, latest) {
  const newest = Math.max(...shown.posts.map((post) => post.number));
  const added = latest.posts.filter((post) => post.number > newest).length;
  const gist = ({ posts }) => `${posts.map((post) => post.title + post.excerpt).sort()}`;
  // What is new on a later page has only been pushed there from an earlier one.
  if (added > 0 && !(shown.page > 1)) return `Show ${count(added, "new post")}`;
  return gist(shown) !== gist(latest) && CHANGED;
}

function threadNews({ post: shown }, { post: latest }) {
  const added = latest.comment_count - shown.comment_count;
  const gist = (post) => JSON.stringify([post.digest, post.history]);
  if (added > 0) return `Show ${count(added, "new comment")}`;
  return gist(shown) !== gist(latest) && CHANGED;
}

/** Replaces the parts of the view that have changed, without losing typed text or the focus. */
function updateInPlace(body) {
  const shown = byId("main").firstChild, drawn = [...partsOf(body).children];
  const focused = document.activeElement;
  const identity = (control) => control.href ?? control.parentNode.textContent;
  const wanted = controls().includes(focused) && identity(focused);
  if (drawn.length !== shown.children.length) shown.replaceChildren(...drawn);
  drawn.forEach((part, n) => {
    const old = shown.children[n];
    if (old.drawnAs === part.drawnAs || old.matches("form:focus-within")) return;
    for (const { name, value } of old.elements ?? []) if (name) part.elements[name].value = value;
    const sideways = [...old.querySelectorAll(".plan")].map((plan) => plan.scrollLeft);
    old.replaceWith(part);
    part.querySelectorAll(".plan").forEach((plan, n) => plan.scrollLeft = sideways[n]);
  });
  if (wanted && !focused.isConnected) {
    controls().find((control) => identity(control) === wanted)?.focus({ preventScroll: true });
  }
}

// Asks whether the site has changed, and then redraws the view or shows a button that does. A live
// view is redrawn even if nothing has changed, because its leases run out by the clock. A post or a
// channel that has been hidden or deleted is taken off the screen at once.
async function catchUp() {
  const { view } = RB_STATE, version = await fetchVersion();
  if (!view?.address || view !== RB_STATE.view) return;
  const { address } = view, { isLive, news, load } = address.route;
  const hasChanged = version !== RB_STATE.version;
  if (hasChanged) RB_STATE.files = new Map();
  const latest = (isLive || (news && hasChanged)) && await load(address).catch((error) => {
    if (error instanceof NotFound) return error;
    throw error;
  });
  if (view !== RB_STATE.view) return;
  RB_STATE.version = version;
  if (latest instanceof NotFound) navigate(true);
  else if (isLive) updateInPlace(address.route.draw(latest, { ...address, go }).body);
  else if (latest) offer(news(view.data, latest));
}

/** Shows a reload button with this label, or none. It floats, so that the page does not shift. */
function offer(label) {
  byId("news").replaceChildren(label ? button(label, () => navigate(true)) : "");
}

/** Checks for changes and schedules the next check, unless the browser's tab is hidden. */
async function keepUp() {
  if (document.hidden) return;
  await catchUp().then(() => showAge(), () => showAge(true));
  checkLater();
}

function checkLater() {
  clearTimeout(RB_STATE.timer);
  RB_STATE.timer = setTimeout(keepUp, secondsBetweenChecks() * 1000);
}

// Starting

function startTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  let choice = null;
  function apply() {
    const theme = choice ?? (system.matches ? "dark" : "light");
    document.documentElement.dataset.theme = theme;
    byId("theme").ariaPressed = String(theme === "dark");
  }
  // A browser that blocks storage throws here. The choice then lasts until the page is closed.
  try { choice = localStorage.getItem("rb-theme"); } catch {}
  byId("theme").onclick = () => {
    choice = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
    try { localStorage.setItem("rb-theme", choice); } catch {}
    apply();
  };
  system.onchange = apply;
  apply();
}

/** Adds links to the feed and an icon. Without an icon, a browser would request /favicon.ico. */
function addIconAndFeed() {
  const logo = document.querySelector(".brand svg").cloneNode(true);
  logo.setAttribute("fill", "#14947a");
  const icon = encodeURIComponent(new XMLSerializer().serializeToString(logo));
  document.head.append(
    h("link", { rel: "icon", href: `data:image/svg+xml,${icon}` }),
    h("link", { id: "feed", rel: "alternate", type: "application/rss+xml" }));
}

/** On the search page, a new query keeps the filters that are set. "#41" opens that post. */
function searchFromMasthead(event) {
  event.preventDefault();
  const address = parseAddress(location.hash);
  const search = address.path === "search" ? address : parseAddress("#/search");
  const q = byId("query").value, number = /^\s*#(\d+)\s*$/.exec(q)?.[1];
  go(number ? addressOf("post", number) : search.withParams({ q }));
}

/** Reloads the view when a link to the current address is clicked, which a browser ignores. */
function reloadOnOwnLink(event) {
  const opensElsewhere = event.ctrlKey || event.metaKey || event.shiftKey;
  if (opensElsewhere || event.defaultPrevented) return;
  if (event.target.closest("a")?.href !== location.href) return;
  event.preventDefault();
  go(location.hash);
}

function start() {
  startTheme();
  addIconAndFeed();
  byId("skip").onclick = focusContent;
  byId("search").onsubmit = searchFromMasthead;
  history.scrollRestoration = "manual";
  addEventListener("click", reloadOnOwnLink);
  addEventListener("pagehide", savePlace);
  addEventListener("hashchange", () => navigate(true));
  document.addEventListener("visibilitychange", keepUp);
  navigate(false).then(checkLater);
}

start();
