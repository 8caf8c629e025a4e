// Package tests holds the end-to-end tests, which run real guests as root. Run
// them with "make host-test PKG=./tests".
package tests
