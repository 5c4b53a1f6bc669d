// Package manual holds the manual's Go listings, as examples that go test runs.
// The listings that need a GPU or a launcher are functions that are only compiled.
package manual
