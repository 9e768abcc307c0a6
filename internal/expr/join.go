package expr

import (
	"slices"
	"strconv"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/parser"
)

// Join finds an equality without which a condition is false, of a value of the left variables and
// one of the right: in "data.id == args.id && …" they are data.id and args.id. Their [Expr.Key]
// can then index many right sides. Both results are nil if there is no such equality.
func Join(condition string, left, right []string) (ofLeft, ofRight *Expr) {
	env, err := cel.NewEnv(cel.OptionalTypes(), cel.EnableMacroCallTracking())
	if err != nil {
		return nil, nil
	}
	parsed, issues := env.Parse(condition)
	if issues.Err() != nil {
		return nil, nil
	}
	tree := parsed.NativeRep()
	// over returns nil for a part that reads other variables, or none: a constant would index nothing.
	over := func(part ast.Expr, variables []string) *Expr {
		source, err := parser.Unparse(part, tree.SourceInfo())
		if err != nil {
			return nil
		}
		if _, err := Compile(source); err == nil {
			return nil
		}
		compiled, _ := Compile(source, variables...)
		return compiled
	}
	for _, sides := range requiredEqualities(tree.Expr()) {
		for _, order := range [][2]int{{0, 1}, {1, 0}} {
			ofLeft, ofRight = over(sides[order[0]], left), over(sides[order[1]], right)
			if ofLeft != nil && ofRight != nil {
				return ofLeft, ofRight
			}
		}
	}
	return nil, nil
}

// requiredEqualities returns the two sides of each == that only && joins to the rest.
func requiredEqualities(e ast.Expr) [][]ast.Expr {
	if e.Kind() != ast.CallKind {
		return nil
	}
	switch call := e.AsCall(); call.FunctionName() {
	case operators.Equals:
		return [][]ast.Expr{call.Args()}
	case operators.LogicalAnd:
		return slices.Concat(requiredEqualities(call.Args()[0]), requiredEqualities(call.Args()[1]))
	default:
		return nil
	}
}

// Key evaluates the expression to a text that is the same for values that are equal. Values that
// differ may share one too. It fails as [Expr.JSON] does.
func (e *Expr) Key(vars Input) (string, error) {
	value, err := e.eval(vars)
	if err != nil {
		return "", err
	}
	switch v := value.(type) {
	case types.String:
		return string(v), nil
	case types.Int, types.Uint, types.Double: // 7 equals 7.0.
		number, _ := v.ConvertToType(types.DoubleType).(types.Double)
		if number == 0 {
			return "0", nil // It may be -0.
		}
		return strconv.FormatFloat(float64(number), 'g', -1, 64), nil
	default:
		return "", nil
	}
}
