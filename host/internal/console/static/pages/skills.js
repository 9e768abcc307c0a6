import { keel } from "../api/keel.js";
import { poll } from "../api/poll.js";
import { component, h } from "../lib/dom.js";
import { href, queryString } from "../lib/router.js";
import { choice, search } from "../ui/filters.js";
import { icon } from "../ui/icons.js";
import { badge, empty, facts, heading, loaded, notice, panel } from "../ui/parts.js";
import { argumentList, code, prose } from "../ui/text.js";

/** @import {Skill, SkillProblem} from "../api/keel.js" */
/** @import {Query} from "../lib/router.js" */

const example = `---
description: Decides what to do about a failed payment.
---
Look the order up, and say whether to try again.`;

export const skillsPage = component("div.page.stack", (/** @type {URLSearchParams} */ _) => (query) => {
  const filter = Object.fromEntries([...query].filter(([name]) => ["q", "trigger", "tag"].includes(name)));
  const triggers = ["event", "schedule", "intent_match", "manual"].map((type) => [type, type.replace("_", " ")]);
  return [
    heading("Skills"),
    h("div.filters", {}, search("q", "Search skills", query), choice("trigger", "Trigger", "Any trigger", triggers, query), filter.tag && choice("tag", "Tag", "Any tag", [], query)),
    list(queryString(filter), filter),
  ];
});

const list = component("div", (/** @type {Query} */ filter, signal) => {
  const found = poll(() => keel.skills(filter), signal);
  return () =>
    loaded(found, ({ skills, problems = [] }) => {
      const cards = h("div.cards", {}, skills.map((skill) => card(skill, problems.some(({ id }) => id === skill.id))));
      if (skills.length + problems.length > 0 && Object.keys(filter).length === 0) return [...problems.map(problemNotice), cards];
      if (skills.length > 0) return cards;
      const named = problems.filter(({ id }) => id.includes(String(filter.q)));
      if (named.length > 0) return named.map(problemNotice);
      if (Object.keys(filter).length > 0) return empty("skills", "No skill matches", h("a", { href: href(["skills"]) }, "Clear the search"));
      return empty("skills", "No skills yet", h("p", {}, "A skill is instructions that an agent loads when it needs them. Save this as skills/triage/SKILL.md:"), code(example));
    });
});

/** @param {SkillProblem} problem */
export function problemNotice({ id, message }) {
  return notice("bad", h("b", {}, `The skill ${id} has a fault. `), message);
}

/**
 * @param {Skill} skill
 * @param {boolean} hasProblem
 */
function card({ id, description, tags, trigger }, hasProblem) {
  return h(
    "a.card",
    { key: id, href: href(["skills", id]), "data-item": true },
    h("h2", {}, id, hasProblem && [" ", badge("broken", "has a fault")]),
    h("p.muted", {}, description),
    h("div.chips", {}, trigger && h("span.chip.accent", {}, icon("triggers"), trigger.type.replace("_", " ")), tags?.map((tag) => h("span.chip", {}, tag))),
  );
}

export const skillPage = component("div.page.narrow", (/** @type {string} */ id, signal) => {
  const found = poll(() => keel.skill(id), signal);
  const problems = poll(keel.skillProblems, signal);
  const triggers = poll(keel.triggers, signal);
  const ownProblems = () => problems.value?.filter((problem) => problem.id === id) ?? [];
  const ownTrigger = () => triggers.value?.triggers.find((trigger) => trigger.id === id);
  return () =>
    loaded(found, (skill) => [
      h("p.crumbs", {}, h("a", { href: href(["skills"]) }, "Skills")),
      heading(skill.id, h("a.button", { href: href(["runs"], ownTrigger() ? { trigger: id } : { skill: id }) }, icon("runs"), "Runs")),
      ...ownProblems().map(problemNotice),
      ownProblems().length > 0 && h("p.muted", {}, "This is the last version that could be read, and the one that agents get."),
      ownTrigger()?.problem && notice("bad", h("b", {}, "Its trigger cannot run. "), ownTrigger()?.problem),
      prose(skill.description),
      facts([
        ["Category", skill.category],
        ["Tags", Boolean(skill.tags?.length) && skill.tags?.map((tag) => h("a.chip", { href: href(["skills"], { tag }) }, tag))],
        ["Tools", skill.tools?.join(", ")],
        ["Depends on", skill.dependencies?.map((other) => h("a.chip", { href: href(["skills", other]) }, other))],
      ]),
      skill.trigger && panel("Trigger", argumentList({ arguments: skill.trigger })),
      panel("Instructions", prose(skill.body), skill.path && h("div.muted.mono", {}, prose(skill.path))),
      ...(skill.examples ?? []).map((example) => panel("Example", argumentList({ arguments: example }))),
    ]);
});
