from brstack.engines.software.x86_64.copier import Copier as Copier
