package httpapi

import (
	"net/http"

	"github.com/keel-agents/keel/events"
)

func addScore(w http.ResponseWriter, r *http.Request) error {
	type request struct {
		Name  string   `json:"name"`
		Value *float64 `json:"value"`
		Note  string   `json:"note"`
		By    string   `json:"by"`
	}
	const example = `{"name": "helpful", "value": 1}, and may add "note"`
	body, err := readFields[request](w, r, example)
	if err != nil {
		return err
	}
	if body.Value == nil { // It must not pass for 0, which is a thumbs down.
		return invalid("the score has no value; the body is like %s", example)
	}
	score, err := clientOf(r).Score(r.Context(), r.PathValue("run"), events.Score{Name: body.Name, Value: *body.Value, Note: body.Note, By: body.By})
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, score)
}

func listScores(w http.ResponseWriter, r *http.Request) error {
	scores, err := clientOf(r).Scores(r.Context(), r.PathValue("run"))
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, map[string][]events.Score{"scores": orEmpty(scores)})
}
