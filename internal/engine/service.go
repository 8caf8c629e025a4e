package engine

// ServiceLabel is the label of a template's start command, which does not keep a sandbox from being idle.
const ServiceLabel = "bulkhead.start"
