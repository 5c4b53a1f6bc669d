// Package seam reaches the unexported fields of GoMLX's back ends, and refuses a version in which they have changed.
package seam

import (
	"errors"
	"fmt"
	"reflect"
	"runtime/debug"
	"strings"
	"unsafe"
)

// Module is a Go module whose fields are reached.
type Module struct {
	Path  string
	Known string // This is a version that has the fields.
}

// Refuse returns the error for a version that the adapter cannot hook. It matches [errors.ErrUnsupported].
func (m Module) Refuse(why error) error {
	return fmt.Errorf("gomlx: %w: segalloc cannot serve %s %s, as it does %s: %w", errors.ErrUnsupported, m.Path, m.version(), m.Known, why)
}

func (m Module) version() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, dep := range info.Deps {
			switch {
			case dep.Path != m.Path:
			case dep.Replace != nil:
				return fmt.Sprintf("%s => %s %s", dep.Version, dep.Replace.Path, dep.Replace.Version)
			default:
				return dep.Version
			}
		}
	}
	return "of an unknown version"
}

// Struct is a structure whose fields are looked up. It collects the errors, so that nothing need be changed before all fields are found.
type Struct struct {
	value reflect.Value
	errs  *[]error
}

// Of returns the structure that a pointer points to.
func Of[T any](pointer *T) Struct { return Struct{reflect.ValueOf(pointer).Elem(), new([]error)} }

// Err says which fields were missing, in this structure and in those that were reached from it.
func (s Struct) Err() error { return errors.Join(*s.errs...) }

func (s Struct) lacks(name, like string) {
	if s.value.IsValid() { // Otherwise the structure itself has been reported.
		*s.errs = append(*s.errs, fmt.Errorf("its %v has no field %s like %s", s.value.Type(), name, like))
	}
}

func (s Struct) field(name string) reflect.Value {
	if !s.value.IsValid() {
		return reflect.Value{}
	}
	return s.value.FieldByName(name)
}

// In returns the structure that a field is, or points to.
func (s Struct) In(name string) Struct {
	f := reflect.Indirect(s.field(name))
	if f.Kind() != reflect.Struct {
		s.lacks(name, "a structure")
		return Struct{errs: s.errs}
	}
	return Struct{f, s.errs}
}

// Elements returns the structures in a field that is a slice of pointers to them.
func (s Struct) Elements(name string) (all []Struct) {
	f := s.field(name)
	if f.Kind() != reflect.Slice || f.Type().Elem().Kind() != reflect.Pointer || f.Type().Elem().Elem().Kind() != reflect.Struct {
		s.lacks(name, "a slice of pointers to structures")
		return nil
	}
	for i := range f.Len() {
		all = append(all, Struct{f.Index(i).Elem(), s.errs})
	}
	return all
}

// Type returns the structure's type. It must have been found.
func (s Struct) Type() reflect.Type { return s.value.Type() }

// Names returns the names of the fields that start with a prefix.
func (s Struct) Names(prefix string) (names []string) {
	if s.value.IsValid() {
		for f := range s.value.Type().Fields() {
			if strings.HasPrefix(f.Name, prefix) {
				names = append(names, f.Name)
			}
		}
	}
	return names
}

// Field returns a field as a T, which must be laid out and called as the field's own type is. If there is none, Err reports it.
func Field[T any](s Struct, name string) *T {
	f, want := s.field(name), reflect.TypeFor[T]()
	if !f.IsValid() || !alike(f.Type(), want) {
		s.lacks(name, want.String())
		return nil
	}
	return (*T)(unsafe.Pointer(f.UnsafeAddr()))
}

// alike reports whether two types differ only in their names. An unsafe.Pointer stands for any pointer.
func alike(have, want reflect.Type) bool {
	switch {
	case have == want:
		return true
	case want.Kind() == reflect.UnsafePointer && have.Kind() == reflect.Pointer:
		return true
	case have.Kind() != want.Kind():
		return false
	case want.Kind() == reflect.Pointer, want.Kind() == reflect.Slice:
		return alike(have.Elem(), want.Elem())
	case want.Kind() == reflect.Func:
		return allAlike(have.NumIn(), want.NumIn(), have.In, want.In) && allAlike(have.NumOut(), want.NumOut(), have.Out, want.Out)
	}
	return want.Kind() <= reflect.Complex128 // Only a scalar is fully described by its kind.
}

func allAlike(haveCount, wantCount int, have, want func(int) reflect.Type) bool {
	if haveCount != wantCount {
		return false
	}
	for i := range haveCount {
		if !alike(have(i), want(i)) {
			return false
		}
	}
	return true
}
