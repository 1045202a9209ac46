//! Events, dispatchers, endpoints, memory and the provider interface of `dapl`.
