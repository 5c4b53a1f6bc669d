// The functions that a loaded shared library imports from others. It calls them through a table of addresses, which can be changed.
#pragma once

#include <c10/util/Exception.h>
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace segalloc_torch::nccl {

class Imports {
 public:
  // Finds the imports whose names begin with a prefix, in the library that holds an address.
  Imports(const void* inside, std::string_view prefix) {
    Dl_info info;
    TORCH_CHECK(dladdr1(inside, &info, reinterpret_cast<void**>(&library_), RTLD_DL_LINKMAP), "no library holds ", inside);
    auto* symbols = reinterpret_cast<const ElfW(Sym)*>(entry(DT_SYMTAB));
    auto* names = reinterpret_cast<const char*>(entry(DT_STRTAB));
    for (auto [table, size] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}}) {
      for (auto& relocation : std::span(reinterpret_cast<const ElfW(Rela)*>(entry(table)), entry(size) / sizeof(ElfW(Rela)))) {
        auto& symbol = symbols[ELF64_R_SYM(relocation.r_info)];
        if (symbol.st_shndx != SHN_UNDEF || !std::string_view(names + symbol.st_name).starts_with(prefix)) continue;
        slots_.emplace(names + symbol.st_name, library_->l_addr + relocation.r_offset);
      }
    }
  }

  bool has(const std::string& name) const { return slots_.contains(name); }

  // Returns the function that the library would call by a name, or null. One that has been preloaded comes first.
  void* find(const char* name) const {
    if (void* global = dlsym(RTLD_DEFAULT, name)) return global;
    void* handle = dlopen(library_->l_name, RTLD_LAZY | RTLD_NOLOAD);
    void* found = dlsym(handle, name);
    dlclose(handle);
    return found;
  }

  // Has the library call another function in place of one that it imports.
  void replace(const std::string& name, void* replacement) const {
    auto pageSize = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
    for (auto [slot, end] = slots_.equal_range(name); slot != end; ++slot) {
      auto* page = reinterpret_cast<void*>(slot->second & -pageSize);
      bool sealed = isSealed(slot->second & -pageSize, pageSize);
      TORCH_CHECK(!sealed || mprotect(page, pageSize, PROT_READ | PROT_WRITE) == 0, "cannot redirect ", name, ": ", std::strerror(errno));
      *reinterpret_cast<void**>(slot->second) = replacement;
      if (sealed) mprotect(page, pageSize, PROT_READ);
    }
  }

 private:
  // Returns a value of the library's dynamic section, or 0. The loader has made its addresses absolute.
  uintptr_t entry(int tag) const {
    for (auto* each = library_->l_ld; each->d_tag != DT_NULL; each++) {
      if (each->d_tag == tag) return each->d_un.d_val;
    }
    return 0;
  }

  // Reports whether the loader has made a page read-only after filling it. It does so to the pages that end within one part of a library.
  static bool isSealed(uintptr_t page, uintptr_t pageSize) {
    auto holds = [](dl_phdr_info* library, size_t, void* last) -> int {
      for (auto& part : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
        if (part.p_type == PT_GNU_RELRO && reinterpret_cast<uintptr_t>(last) - (library->dlpi_addr + part.p_vaddr) < part.p_memsz) return 1;
      }
      return 0;
    };
    return dl_iterate_phdr(holds, reinterpret_cast<void*>(page + pageSize - 1));
  }

  link_map* library_ = nullptr;
  std::multimap<std::string, uintptr_t> slots_;
};

}  // namespace segalloc_torch::nccl
