package httpapi

import (
	"context"
	"net/http"
	"slices"

	"github.com/keel-agents/keel/skills"
)

func listAgents(w http.ResponseWriter, r *http.Request) error {
	all, err := clientOf(r).Agents(r.Context())
	if err != nil {
		return err
	}
	return writeList(w, "agents", all)
}

type skillList struct {
	Skills   []skills.Skill         `json:"skills"`
	Problems []skills.ListedProblem `json:"problems,omitempty"`
}

func (a *API) listSkills(w http.ResponseWriter, r *http.Request) error {
	q := r.URL.Query()
	query := skills.Query{Text: q.Get("q"), Tag: q.Get("tag"), Category: q.Get("category"), Trigger: skills.TriggerType(q.Get("trigger"))}
	all, err := a.client.Skills(r.Context(), query)
	if err != nil {
		return err
	}
	problems, err := a.client.SkillProblems(r.Context())
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, skillList{Skills: orEmpty(all), Problems: problems})
}

func (a *API) getSkill(w http.ResponseWriter, r *http.Request) error {
	id := r.PathValue("id")
	skill, err := a.client.Skill(r.Context(), id)
	if err == nil {
		return writeJSON(w, http.StatusOK, skill)
	}
	// The runtime says why it has no such skill only in words.
	all, listErr := a.client.Skills(r.Context(), skills.Query{})
	if listErr == nil && !slices.ContainsFunc(all, func(s skills.Skill) bool { return s.ID == id }) {
		return refuse(http.StatusNotFound, "%v", err)
	}
	return err
}

func (a *API) listTriggers(w http.ResponseWriter, r *http.Request) error {
	all, err := a.client.Triggers(r.Context())
	if err != nil {
		return err
	}
	return writeList(w, "triggers", all)
}

func setTrigger(set func(ctx context.Context, id string) error) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		if err := set(r.Context(), r.PathValue("id")); err != nil {
			return err
		}
		w.WriteHeader(http.StatusNoContent)
		return nil
	}
}
