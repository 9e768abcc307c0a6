package openai

import (
	"cmp"
	"encoding/json"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/internal/text"
)

// Content is what a message says, in either API: a string, or a list of parts.
type Content []part

// UnmarshalJSON implements [json.Unmarshaler].
func (c *Content) UnmarshalJSON(raw []byte) error {
	if raw[0] != '"' {
		return json.Unmarshal(raw, (*[]part)(c))
	}
	*c = Content{{Type: "text"}}
	return json.Unmarshal(raw, &(*c)[0].Text)
}

type part struct {
	Type     string   `json:"type"`
	Text     string   `json:"text"`
	Refusal  string   `json:"refusal"`
	ImageURL imageURL `json:"image_url"`
	// A file's fields are in File for Chat Completions, and in the part itself for Responses.
	File file `json:"file"`
	file
}

type file struct {
	Filename string `json:"filename"`
	FileData string `json:"file_data"`
}

// imageURL is a string for Responses, and an object for Chat Completions.
type imageURL struct {
	URL string `json:"url"`
}

func (u *imageURL) UnmarshalJSON(raw []byte) error {
	if raw[0] == '"' {
		return json.Unmarshal(raw, &u.URL)
	}
	type object imageURL
	return json.Unmarshal(raw, (*object)(u))
}

// read returns the text of the parts, each on a line of its own, and their files.
func (c Content) read() (said string, files []events.Attachment, err error) {
	var texts []string
	for _, p := range c {
		switch p.Type {
		case "text", "input_text", "output_text", "refusal":
			texts = append(texts, p.Text+p.Refusal)
		case "image_url", "input_image", "file", "input_file":
			attachment, err := p.attachment()
			if err != nil {
				return "", nil, err
			}
			files = append(files, attachment)
		default:
			return "", nil, doors.Invalid("a message has a part of the type %q; send text, images and files", text.Line(p.Type, 40))
		}
	}
	return strings.Join(texts, "\n"), files, nil
}

func (p part) attachment() (events.Attachment, error) {
	if p.ImageURL.URL != "" {
		return doors.Attachment("", p.ImageURL.URL)
	}
	f := cmp.Or(p.File, p.file)
	switch {
	case f.FileData == "":
		return events.Attachment{}, doors.Invalid("Keel keeps no uploads and fetches no URL; send a file's bytes in file_data, or an image's as a data: URL in image_url")
	case !strings.HasPrefix(f.FileData, "data:"):
		return doors.Attachment(f.Filename, "data:;base64,"+f.FileData)
	}
	return doors.Attachment(f.Filename, f.FileData)
}
