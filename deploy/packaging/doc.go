// Package packaging holds the files of the tarball and the .deb, and the test of every
// way to install Bulkhead. It has no code to import.
package packaging
