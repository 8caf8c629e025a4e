package daemon

import (
	"net/http"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/openapi"
)

func imageRoutes() []*route {
	return []*route{
		handle("POST "+own+"/images", "Pull an image", http.StatusCreated, (*Server).pullImage),
		handle("GET "+own+"/images", "List images", http.StatusOK, (*Server).listImages),
		handle("DELETE "+own+"/images/{name}", "Remove an image; a key, one of its own", http.StatusNoContent, (*Server).removeImage),
	}
}

func operatorsImageRoutes() []*route {
	return []*route{
		raw("PUT "+own+"/images/{name}", "Import an image from a tar stream, as the operator", http.StatusCreated, jsonBody[api.ImageInfo](), (*Server).importImage).takes(openapi.Body{Media: openapi.Bytes}),
	}
}
