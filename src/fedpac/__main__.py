from fedpac.cli import main

raise SystemExit(main())
