// Package openapi writes an OpenAPI 3.0 document from the routes that a server
// really has, and from the Go types that they really decode and encode.
package openapi

import (
	"cmp"
	"encoding/json"
	"maps"
	"net/http"
	"path"
	"reflect"
	"strconv"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// Media types.
const (
	JSON  = "application/json"
	Bytes = "application/octet-stream"
)

// Body describes a request's or a response's. The zero value is none. In a stream,
// Type is that of each message.
type Body struct {
	Media string
	Type  reflect.Type
}

// Operation describes a route.
type Operation struct {
	Method, Path, Summary, Tag string
	// Query and Headers name optional parameters.
	Query, Headers    []string
	Request, Response Body
	// Status is that of success.
	Status int
	// Security names schemes, of which any one will do.
	Security []string
}

// Document describes an API.
type Document struct {
	Title, Version, Description string
	// Schemes maps each security scheme to the header that carries it.
	Schemes    map[string]string
	Operations []Operation
	// Errors holds the types that a failure may have.
	Errors []reflect.Type
}

type object = map[string]any

// Encode returns the document as JSON.
func (d *Document) Encode() ([]byte, error) {
	named, paths, schemes := schemas{}, map[string]object{}, object{}
	var failures []any
	for _, t := range d.Errors {
		failures = append(failures, named.of(t))
	}
	for name, header := range d.Schemes {
		schemes[name] = object{"type": "apiKey", "in": "header", "name": header}
	}
	for _, op := range d.Operations {
		if paths[op.Path] == nil {
			paths[op.Path] = object{}
		}
		paths[op.Path][strings.ToLower(op.Method)] = named.operation(&op)
	}
	data, err := json.MarshalIndent(object{
		"openapi": "3.0.3",
		"info":    object{"title": d.Title, "version": d.Version, "description": d.Description},
		"paths":   paths,
		"components": object{"schemas": named, "securitySchemes": schemes, "responses": object{
			"Failure": object{"description": "Failure", "content": object{JSON: object{"schema": object{"anyOf": failures}}}},
		}},
	}, "", " ")
	return append(data, '\n'), err
}

type schemas object

func (s schemas) operation(op *Operation) object {
	parameters, security := []any{}, []any{}
	add := func(in string, names ...string) {
		for _, name := range names {
			parameters = append(parameters, object{"name": name, "in": in, "required": in == "path", "schema": object{"type": "string"}})
		}
	}
	for part := range strings.SplitSeq(op.Path, "/") {
		if strings.HasPrefix(part, "{") {
			add("path", strings.Trim(part, "{}"))
		}
	}
	add("query", op.Query...)
	add("header", op.Headers...)
	for _, name := range op.Security {
		security = append(security, object{name: []any{}})
	}
	success := s.body(op.Response)
	success["description"] = http.StatusText(op.Status)
	described := object{
		"summary": op.Summary, "tags": []string{op.Tag}, "parameters": parameters, "security": security,
		"responses": object{strconv.Itoa(op.Status): success, "default": object{"$ref": "#/components/responses/Failure"}},
	}
	if op.Request.Media != "" {
		described["requestBody"] = s.body(op.Request)
	}
	return described
}

func (s schemas) body(b Body) object {
	if b.Media == "" {
		return object{}
	}
	schema := object{"type": "string", "format": "binary"}
	if b.Type != nil {
		schema = s.of(b.Type)
	}
	return object{"content": object{b.Media: object{"schema": schema}}}
}

func (s schemas) of(t reflect.Type) object {
	switch t {
	case reflect.TypeFor[time.Time]():
		return object{"type": "string", "format": "date-time"}
	case reflect.TypeFor[time.Duration]():
		return object{"type": "integer", "description": "nanoseconds"}
	case reflect.TypeFor[[]byte](), reflect.TypeFor[protocol.Text]():
		return object{"type": "string", "format": "byte"}
	}
	switch t.Kind() {
	case reflect.Pointer:
		return object{"nullable": true, "allOf": []any{s.of(t.Elem())}}
	case reflect.String:
		return object{"type": "string"}
	case reflect.Bool:
		return object{"type": "boolean"}
	case reflect.Float64:
		return object{"type": "number"}
	case reflect.Int, reflect.Int32, reflect.Int64, reflect.Uint16, reflect.Uint32, reflect.Uint64:
		return object{"type": "integer"}
	case reflect.Slice:
		return object{"type": "array", "items": s.of(t.Elem())}
	case reflect.Map:
		return object{"type": "object", "additionalProperties": s.of(t.Elem())}
	case reflect.Struct:
		properties, required := s.fields(t)
		schema := object{"type": "object", "properties": properties, "additionalProperties": false}
		if required != nil {
			schema["required"] = required
		}
		if t.Name() == "" {
			return schema
		}
		name := path.Base(t.PkgPath()) + "." + t.Name()
		s[name] = schema
		return object{"$ref": "#/components/schemas/" + name}
	}
	return object{"nullable": true}
}

// fields follows encoding/json. A field is required if it is never left out.
func (s schemas) fields(t reflect.Type) (properties object, required []string) {
	properties = object{}
	for field := range t.Fields() {
		name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
		switch {
		case field.Anonymous && name == "":
			inner, needed := s.fields(field.Type)
			maps.Copy(properties, inner)
			required = append(required, needed...)
			continue
		case name == "-" || !field.IsExported():
			continue
		}
		name = cmp.Or(name, field.Name)
		properties[name] = s.of(field.Type)
		if options == "string" {
			properties[name] = object{"type": "string"}
		}
		if !strings.HasPrefix(options, "omit") {
			required = append(required, name)
		}
	}
	return properties, required
}
