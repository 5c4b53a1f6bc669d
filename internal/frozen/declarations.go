package main

import (
	"cmp"
	"fmt"
	"go/types"
	"regexp"
	"strings"
)

// A listing is the lines of one package. They leave out what can change without breaking a
// user: the names of parameters and private types, and the order of fields and methods.
type listing struct {
	pkg   *types.Package
	lines []string
}

func declarations(pkg *types.Package) []string {
	l := listing{pkg: pkg}
	for _, name := range pkg.Scope().Names() {
		object := pkg.Scope().Lookup(name)
		if !object.Exported() {
			continue
		}
		switch object := object.(type) {
		case *types.Const:
			if name == "Version" { // of a file format, which may rise
				l.add("const %s %s", name, l.spell(object.Type()))
			} else {
				l.add("const %s %s = %s", name, l.spell(object.Type()), object.Val().ExactString())
			}
		case *types.Var:
			l.add("var %s %s", name, l.spell(object.Type()))
		case *types.Func:
			l.add("func %s%s", name, l.signature(object.Signature()))
		case *types.TypeName:
			l.addType(object)
		}
	}
	return l.lines
}

func (l *listing) add(format string, args ...any) {
	folder := strings.TrimPrefix(strings.TrimPrefix(l.pkg.Path(), module), "/")
	l.lines = append(l.lines, cmp.Or(folder, ".")+": "+fmt.Sprintf(format, args...))
}

func (l *listing) addType(object *types.TypeName) {
	named, ok := object.Type().(*types.Named)
	if !ok {
		l.add("type %s = %s", object.Name(), l.spell(types.Unalias(object.Type())))
		return
	}
	name := object.Name()
	declared := name + l.typeParams(named.TypeParams())
	switch under := named.Underlying().(type) {
	case *types.Interface:
		// All on one line, since one more method breaks those who implement it.
		var methods []string
		for m := range under.Methods() {
			methods = append(methods, m.Name()+l.signature(m.Signature()))
		}
		l.add("type %s interface { %s }", declared, strings.Join(methods, "; "))
		return
	case *types.Struct:
		l.add("type %s struct", declared)
		// One that is only used through a pointer may stop being comparable.
		if fields := l.addFields(name, under); types.Comparable(named) && (fields > 0 || hasValueMethods(named)) {
			l.add("type %s is comparable", name)
		}
	default:
		l.add("type %s %s", declared, l.spell(under))
	}
	ofValue := types.NewMethodSet(named)
	for m := range types.NewMethodSet(types.NewPointer(named)).Methods() {
		if !m.Obj().Exported() {
			continue
		}
		receiver := name
		if ofValue.Lookup(l.pkg, m.Obj().Name()) == nil {
			receiver = "*" + name
		}
		l.add("method (%s) %s%s", receiver, m.Obj().Name(), l.signature(m.Type().(*types.Signature)))
	}
}

func hasValueMethods(named *types.Named) bool {
	for m := range types.NewMethodSet(named).Methods() {
		if m.Obj().Exported() {
			return true
		}
	}
	return false
}

// addFields also adds those that a private embedded struct brings. It returns how many it has added.
func (l *listing) addFields(owner string, s *types.Struct) (n int) {
	for i := range s.NumFields() {
		f := s.Field(i)
		if !f.Exported() {
			under := f.Type().Underlying()
			if pointer, ok := under.(*types.Pointer); ok {
				under = pointer.Elem().Underlying()
			}
			if inner, ok := under.(*types.Struct); ok && f.Embedded() {
				n += l.addFields(owner, inner)
			}
			continue
		}
		n++
		kind := "field"
		if f.Embedded() {
			kind = "embedded"
		}
		l.add("%s %s.%s %s", kind, owner, f.Name(), strings.TrimSpace(l.spell(f.Type())+" "+s.Tag(i)))
	}
	return n
}

func (l *listing) typeParams(params *types.TypeParamList) string {
	var each []string
	for p := range params.TypeParams() {
		each = append(each, p.Obj().Name()+" "+l.spell(p.Constraint()))
	}
	if each == nil {
		return ""
	}
	return "[" + strings.Join(each, ", ") + "]"
}

func (l *listing) signature(s *types.Signature) string {
	return l.typeParams(s.TypeParams()) + strings.TrimPrefix(l.spell(s), "func")
}

const here = "\x00" // stands for the package's own name until its private types are found

var private = regexp.MustCompile(here + `\.[a-z_]\w*`)

func (l *listing) spell(t types.Type) string {
	text := types.TypeString(unnamed(t), func(p *types.Package) string {
		switch {
		case p == l.pkg:
			return here
		case internal(p.Path()):
			return p.Path()
		}
		return p.Name()
	})
	return strings.ReplaceAll(private.ReplaceAllString(text, "private"), here+".", "")
}

// unnamed drops the names of a function's parameters and results.
func unnamed(t types.Type) types.Type {
	s, ok := t.(*types.Signature)
	if !ok {
		return t
	}
	strip := func(tuple *types.Tuple) *types.Tuple {
		var vars []*types.Var
		for v := range tuple.Variables() {
			vars = append(vars, types.NewParam(v.Pos(), v.Pkg(), "", unnamed(v.Type())))
		}
		return types.NewTuple(vars...)
	}
	return types.NewSignatureType(nil, nil, nil, strip(s.Params()), strip(s.Results()), s.Variadic())
}
