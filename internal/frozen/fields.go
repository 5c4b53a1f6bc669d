package main

import (
	"cmp"
	"encoding"
	"reflect"
	"strings"
)

// jsonFields lists each value in the JSON of a t, as its path from the given one and its kind.
func jsonFields(path string, t reflect.Type) (lines []string) {
	if reflect.PointerTo(t).Implements(reflect.TypeFor[encoding.TextMarshaler]()) {
		return []string{path + " string"}
	}
	switch t.Kind() {
	case reflect.Pointer:
		return jsonFields(path, t.Elem())
	case reflect.Slice, reflect.Array:
		return jsonFields(path+"[]", t.Elem())
	case reflect.Map:
		return jsonFields(path+".*", t.Elem())
	case reflect.String, reflect.Bool, reflect.Interface:
		return []string{path + " " + t.Kind().String()}
	case reflect.Struct:
		for f := range t.Fields() {
			switch name, _, _ := strings.Cut(f.Tag.Get("json"), ","); {
			case f.Anonymous && name == "":
				lines = append(lines, jsonFields(path, f.Type)...)
			case f.IsExported() && name != "-":
				lines = append(lines, jsonFields(path+"."+cmp.Or(name, f.Name), f.Type)...)
			}
		}
		return lines
	default:
		return []string{path + " number"}
	}
}
