package expr

import (
	"bytes"
	"encoding/json"
)

// Document is JSON whose string values are templates. It is safe for concurrent use.
type Document struct {
	literals  [][]byte // One more than there are templates.
	templates []*Template
}

// ParseDocument checks a document whose expressions may use the named variables.
func ParseDocument(source json.RawMessage, variables ...string) (*Document, error) {
	var compact bytes.Buffer
	if err := json.Compact(&compact, source); err != nil {
		return nil, err
	}
	source = compact.Bytes()
	d, dec := &Document{}, json.NewDecoder(bytes.NewReader(source))
	dec.UseNumber()
	var copied int64
	for from := int64(0); from < int64(len(source)); from = dec.InputOffset() {
		token, err := dec.Token()
		if err != nil {
			return nil, err
		}
		text, isString := token.(string)
		if isKey := bytes.HasPrefix(source[dec.InputOffset():], []byte(":")); !isString || isKey {
			continue
		}
		t, err := ParseTemplate(text, variables...)
		if err != nil {
			return nil, err
		}
		opens := from + int64(bytes.IndexByte(source[from:], '"'))
		d.literals, d.templates = append(d.literals, source[copied:opens]), append(d.templates, t)
		copied = dec.InputOffset()
	}
	d.literals = append(d.literals, source[copied:])
	return d, nil
}

// Render fills in each string as [Template.JSON] does.
func (d *Document) Render(vars Input) (json.RawMessage, error) {
	var out json.RawMessage
	for i, t := range d.templates {
		value, err := t.JSON(vars)
		if err != nil {
			return nil, err
		}
		out = append(append(out, d.literals[i]...), value...)
	}
	return append(out, d.literals[len(d.templates)]...), nil
}
