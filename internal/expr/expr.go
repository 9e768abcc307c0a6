// Package expr compiles and evaluates what a config or a skill says about JSON data: CEL
// conditions and values, templates with CEL in {{ … }}, and JSON Schemas.
//
// Begin with [Compile], [ParseTemplate], [ParsePrompt] or [CompileSchema]. Each checks its source
// once, and returns a value that is safe for concurrent use. The same input always gives the same
// result and the same error, since both go into events. [Schema.Coerce] corrects a model's slips
// in the arguments of a tool.
package expr

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
	"cel.dev/cel-go/ext"
	"cel.dev/cel-go/interpreter"

	"github.com/keel-agents/keel/internal/text"
)

// costLimit stops an expression that loops over large data.
const costLimit = 1_000_000

// Input is what an expression is evaluated over: [Vars] or a [Scope].
type Input interface {
	scope() *Scope
}

// Vars gives each variable's value as JSON. An empty one is an empty object.
type Vars map[string]json.RawMessage

func (v Vars) scope() *Scope {
	return NewScope(func(name string) json.RawMessage { return v[name] })
}

// Scope is variables that many expressions read. Each is fetched and parsed once,
// and only if it is used. It is not safe for concurrent use.
type Scope struct {
	fetch  func(name string) json.RawMessage
	parsed map[string]ref.Val
	// outer, if set, has the variables that fetch does not.
	outer *Scope
}

// NewScope returns the scope whose values fetch gives, as in [Vars].
func NewScope(fetch func(name string) json.RawMessage) *Scope {
	return &Scope{fetch: fetch, parsed: map[string]ref.Val{}}
}

// With returns a scope that has more variables, and shares what this one has parsed.
func (s *Scope) With(vars Vars) *Scope {
	inner := vars.scope()
	inner.outer = s
	return inner
}

func (s *Scope) scope() *Scope { return s }

// activation is a scope as CEL reads it.
type activation struct{ *Scope }

func (activation) Parent() cel.Activation { return nil }

func (a activation) ResolveName(name string) (any, bool) {
	if a.outer != nil && a.fetch(name) == nil {
		return activation{a.outer}.ResolveName(name)
	}
	if a.parsed[name] == nil {
		a.parsed[name] = parse(a.fetch(name))
	}
	return a.parsed[name], true
}

// String returns s as a value for [Vars].
func String(s string) json.RawMessage {
	encoded, _ := json.Marshal(s) // A string always encodes.
	return encoded
}

// Caller returns the variable caller, as a value for [Vars]. An empty name is left out, so that
// an expression which reads it fails, and does not match other data that is empty too.
func Caller(tenant, user string) json.RawMessage {
	encoded, _ := json.Marshal(struct { // Strings always encode.
		Tenant string `json:"tenant,omitempty"`
		User   string `json:"user,omitempty"`
	}{tenant, user})
	return encoded
}

// Expr is a compiled expression. It is safe for concurrent use.
type Expr struct {
	source  string
	program cel.Program
	result  *cel.Type
}

// Compile checks an expression that may use the named variables. It fails for a syntax
// error, or an unknown variable or function.
func Compile(source string, variables ...string) (*Expr, error) {
	declared := map[string]*cel.Type{}
	for _, name := range variables {
		declared[name] = cel.DynType
	}
	ast, env, err := check(source, declared)
	if err != nil {
		return nil, fmt.Errorf("%q is not valid CEL over %s: %w", source, strings.Join(variables, ", "), err)
	}
	return newExpr(source, ast, env)
}

// check parses an expression and checks its types.
func check(source string, variables map[string]*cel.Type) (*cel.Ast, *cel.Env, error) {
	options := []cel.EnvOption{cel.CrossTypeNumericComparisons(true), cel.OptionalTypes(), ext.Strings()}
	for name, kind := range variables {
		options = append(options, cel.Variable(name, kind))
	}
	env, err := cel.NewEnv(options...)
	if err != nil {
		return nil, nil, err
	}
	ast, issues := env.Compile(source)
	if issues.Err() != nil {
		message, _, _ := strings.Cut(issues.Errors()[0].Message, " (in container")
		return nil, nil, errors.New(message)
	}
	return ast, env, nil
}

func newExpr(source string, ast *cel.Ast, env *cel.Env) (*Expr, error) {
	program, err := env.Program(ast, cel.CostLimit(costLimit))
	if err != nil {
		return nil, fmt.Errorf("%q: %w", source, err)
	}
	return &Expr{source: source, program: program, result: ast.OutputType()}, nil
}

// CompileCondition is [Compile] for an expression that must give true or false.
func CompileCondition(source string, variables ...string) (*Expr, error) {
	e, err := Compile(source, variables...)
	if err == nil && e.result.Kind() != types.BoolKind && e.result.Kind() != types.DynKind {
		return nil, fmt.Errorf("%q gives a %s, and not true or false", source, e.result)
	}
	return e, err
}

// Bool evaluates a condition. It fails as [Expr.JSON] does, or if the value is not true or false.
func (e *Expr) Bool(vars Input) (bool, error) {
	value, err := e.eval(vars)
	if err != nil {
		return false, err
	}
	b, ok := value.(types.Bool)
	if !ok {
		return false, fmt.Errorf("%s gives a %s, and not true or false", e.source, value.Type().TypeName())
	}
	return bool(b), nil
}

// JSON evaluates the expression to a JSON value. It fails for a missing key, a wrong type,
// or an evaluation that passes the cost limit.
func (e *Expr) JSON(vars Input) (json.RawMessage, error) {
	value, err := e.eval(vars)
	if err != nil {
		return nil, err
	}
	encoded, err := text.JSON(fromCEL(value))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", e.source, err)
	}
	return encoded, nil
}

func (e *Expr) eval(vars Input) (ref.Val, error) {
	value, _, err := e.program.Eval(activation{vars.scope()})
	if stopped, ok := errors.AsType[interpreter.EvalCancelledError](err); ok && stopped.Cause == interpreter.CostLimitExceeded {
		return nil, fmt.Errorf("%s: its cost passed the limit of %d, about one for each operation; loop over less data", e.source, costLimit)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", e.source, err)
	}
	return value, nil
}

func parse(raw json.RawMessage) ref.Val {
	var value any = map[string]any{}
	dec := json.NewDecoder(bytes.NewReader(raw))
	dec.UseNumber()
	if len(raw) > 0 {
		if err := dec.Decode(&value); err != nil {
			return types.WrapErr(err)
		}
	}
	return types.DefaultTypeAdapter.NativeToValue(toCEL(value))
}

// toCEL keeps every digit of a whole number, which a float64 would not. One too
// large for 64 bits becomes its text.
func toCEL(value any) any {
	switch v := value.(type) {
	case map[string]any:
		for key, item := range v {
			v[key] = toCEL(item)
		}
	case []any:
		for i, item := range v {
			v[i] = toCEL(item)
		}
	case json.Number:
		n, err := v.Int64()
		if err == nil {
			return n
		}
		if u, err := strconv.ParseUint(v.String(), 10, 64); err == nil {
			return u
		}
		if errors.Is(err, strconv.ErrRange) && !strings.ContainsAny(v.String(), ".eE") {
			return v.String()
		}
		f, _ := v.Float64() // Out of range, it is an infinity.
		return f
	}
	return value
}

func fromCEL(value ref.Val) any {
	switch v := value.(type) {
	case types.Null:
		return nil
	case traits.Mapper:
		object := map[string]any{}
		for it := v.Iterator(); it.HasNext() == types.True; {
			key := it.Next()
			object[fmt.Sprint(key.Value())] = fromCEL(v.Get(key))
		}
		return object
	case traits.Lister:
		list := []any{}
		for it := v.Iterator(); it.HasNext() == types.True; {
			list = append(list, fromCEL(it.Next()))
		}
		return list
	default:
		return value.Value()
	}
}
