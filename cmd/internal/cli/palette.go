package cli

// Palette colours text if it is true, and leaves it plain if it is false.
type Palette bool

// Dim is for what a reader may skip.
func (p Palette) Dim(s string) string { return p.paint("2", s) }

// Bold is for what a reader must not miss.
func (p Palette) Bold(s string) string { return p.paint("1", s) }

// Red is for what failed or goes away.
func (p Palette) Red(s string) string { return p.paint("31", s) }

// Green is for what is added.
func (p Palette) Green(s string) string { return p.paint("32", s) }

// Yellow is for what waits for a person.
func (p Palette) Yellow(s string) string { return p.paint("33", s) }

func (p Palette) paint(code, s string) string {
	if !bool(p) || s == "" {
		return s
	}
	return "\x1b[" + code + "m" + s + "\x1b[0m"
}
