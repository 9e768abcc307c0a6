package text

// MaxDepth bounds the nesting of JSON that goes inside an event. Decoders have a
// limit of their own, and an event past it could be stored and never read.
const MaxDepth = 64

// TooDeep reports whether JSON nests further than [MaxDepth].
func TooDeep(json []byte) bool {
	depth, inString := 0, false
	for i := 0; i < len(json) && depth <= MaxDepth; i++ {
		switch c := json[i]; {
		case c == '\\':
			i++
		case c == '"':
			inString = !inString
		case inString:
		case c == '{' || c == '[':
			depth++
		case c == '}' || c == ']':
			depth--
		}
	}
	return depth > MaxDepth
}
