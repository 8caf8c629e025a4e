// Package fleet tests the chart with a real control plane, a real S3 server, and emulated hosts for nodes.
// "make fleet-test" runs it.
package fleet
