// What the allocators are told, from all the places where a PyTorch program can say it.
#pragma once

#include <c10/core/Device.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <locale>
#include <map>
#include <optional>
#include <sstream>
#include <string>

namespace segalloc_torch {

// Whether a variable is on, by PyTorch's rule for those of its process groups.
inline bool isOn(const char* variable) {
  const char* set = std::getenv(variable);
  std::string value = set ? set : "";
  std::ranges::transform(value, value.begin(), [](unsigned char c) { return std::tolower(c); });
  return value == "1" || value == "y" || value == "yes" || value == "t" || value == "true";
}

inline bool registersEverySegment() {
  return isOn("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK") || isOn("NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK");
}

class Settings {
 public:
  std::string tuning;                            // the keys of PyTorch's own settings that segalloc follows
  std::optional<size_t> history;                 // the events to keep, if a call has chosen that
  std::map<c10::DeviceIndex, double> fractions;  // from set_per_process_memory_fraction

  explicit Settings(std::string given) : given_(std::move(given)) {}

  // Reads the environment, unless it has. A script may set it at any time before its first use of a device.
  void freezeEnvironment() {
    if (!environment_) environment_ = readEnvironment();
  }

  // Any string resets some keys, and only the last goes into snapshots. So one string has everything, and its later keys win.
  std::string text(c10::DeviceIndex device) const {
    std::ostringstream all;
    all.imbue(std::locale::classic());
    all.precision(std::numeric_limits<double>::max_digits10);
    all << "prompt_frees:True";
    for (const std::string& more : {tuning, environment_ ? *environment_ : readEnvironment(), given_}) {
      if (!isBlank(more)) all << "," << more;
    }
    if (history) all << ",history:" << *history;
    if (auto set = fractions.find(device); set != fractions.end()) all << "," << fractionKey << set->second;
    return all.str();
  }

  double fraction(c10::DeviceIndex device) const {
    std::string all = text(device);
    std::erase_if(all, [](unsigned char c) { return std::isspace(c); });
    double found = 1;
    if (size_t at = all.rfind(fractionKey); at != all.npos) {
      std::istringstream value(all.substr(at + fractionKey.size()));
      value.imbue(std::locale::classic());
      value >> found;
    }
    return found;
  }

 private:
  static constexpr std::string_view fractionKey = "per_process_memory_fraction:";

  static bool isBlank(const std::string& text) { return text.find_first_not_of(" \t\r\n") == text.npos; }

  // A collective on a tensor that spans pages would have to be copied, so there are no pages if every segment is to be registered.
  static std::string readEnvironment() {
    const char* variable = std::getenv("SEGALLOC_CONF");
    std::string conf = variable ? variable : "";
    if (!registersEverySegment() && !isOn("TORCH_DIST_USE_NCCL2")) return conf;
    return isBlank(conf) ? "pages:False" : "pages:False," + conf;
  }

  std::string given_;  // to install
  std::optional<std::string> environment_;
};

}  // namespace segalloc_torch
